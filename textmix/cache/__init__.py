"""The offline cache: its format, writer and reader."""
