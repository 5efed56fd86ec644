"""Lets `python -m textmix` stand for the `textmix` command."""

from textmix.cli.main import run

if __name__ == "__main__":
    run()
