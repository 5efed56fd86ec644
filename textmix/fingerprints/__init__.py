"""Digests of code and values that are the same in any process and on any machine."""

from textmix.fingerprints.rules import LATEST_RULES, current_rules, using_rules
from textmix.fingerprints.values import FORMER_DEFAULT, digest
