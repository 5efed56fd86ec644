"""Recognizes a change that a restored state holds already.

A script that restores step 10, skips 3 batches and saves may run again after a crash. It then
restores its own save, which has the skip. So may a slow host, after a quick one has saved.
"""

from textmix.loader.log import Change, Log


class RepeatedCalls:
    """The calls that end a restored log at the state's step, and have not been made again."""

    def __init__(self, log: Log, step: int):
        self._restored = log.phases[-1]
        self._calls = []
        if self._restored.step == step:
            self._calls = [change for change in log.changes[1:] if change["step"] == step]

    def take(self, change: Change, log: Log, step: int) -> bool:
        """Returns whether a call repeats one of them. Each counts once."""
        call = {"step": step, **change}
        if call not in self._calls:
            return False
        if not log.leads_to(step, self._restored.index, self._restored.digest):
            return False  # The loader has since gone back, and another way.
        last = log.phases[-1]
        if any(getattr(last, key) != value for key, value in call.items() if key != "skip"):
            return False  # Later calls have come, or have replaced these rates or this shape.
        self._calls.remove(call)
        return True
