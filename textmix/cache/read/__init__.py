"""Reads caches: finds a version, and fetches its lengths, tokens and fields."""
