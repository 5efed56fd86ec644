"""Builds caches: plans the jobs, runs them, and publishes a version."""
