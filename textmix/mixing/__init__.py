"""Rates, and the schedule that follows them."""
