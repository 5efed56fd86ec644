"""Shows what a model will be fed."""
