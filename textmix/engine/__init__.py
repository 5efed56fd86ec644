"""Joins readers, the schedule and fill into rows."""
