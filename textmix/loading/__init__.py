"""Resumable loading across hosts."""
