"""The block engine: blocks, specs, plans, streams and seeds."""
