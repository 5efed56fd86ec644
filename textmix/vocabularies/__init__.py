"""Vocabularies, and the features that use them."""
