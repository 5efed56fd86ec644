"""Trimming, padding and packing."""
