"""Compares textmix with its peers. See docs/benchmarks.md."""
