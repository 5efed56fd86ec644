from . import batching as batching
