"""Digests of code and values that are the same in any process and on any machine."""

from textmix.fingerprints.values import digest
