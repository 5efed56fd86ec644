"""The `textmix` command."""
