"""Task features to model features."""
