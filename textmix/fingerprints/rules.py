"""The versions of the rules by which digests are made.

Caches and loader states hold digests, so each is compared by the rules that made it. Rules 1 are
those of format 1 caches and states. Rules 2 cover more, and give the same digest wherever they
find nothing more.
"""

import contextlib
import contextvars
from collections.abc import Iterator

LATEST_RULES = 2
_RULES = contextvars.ContextVar("fingerprint_rules", default=LATEST_RULES)


def current_rules() -> int:
    return _RULES.get()


@contextlib.contextmanager
def using_rules(version: int) -> Iterator[None]:
    """Has this thread make its digests by one version of the rules. It is a decorator too."""
    token = _RULES.set(version)
    try:
        yield
    finally:
        _RULES.reset(token)
