"""The offline cache: its format, and how it is built and read."""
