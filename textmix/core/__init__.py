"""The block engine: blocks, plans, streams and the bridge to tf.data."""
