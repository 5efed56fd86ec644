"""Reads the states of earlier formats. No other folder knows their layout or their defaults."""
