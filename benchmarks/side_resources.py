"""textmix's use of memory, threads and files through `get_dataset`. These need Linux."""

import collections
import gc
import threading
from pathlib import Path

import textmix
from benchmarks import data, definitions, side_textmix, timing


def peak_memory(work: Path, action: str, copies: str) -> float:
    """Returns the peak of the whole process while it builds a cache, or reads one epoch."""
    name, peak, done = definitions.pairs(textmix, work, int(copies)), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], timing.private_megabytes())

    threading.Thread(target=watch).start()
    try:
        if action != "read":
            side_textmix.cached(work, name, overwrite=action == "build")
        if action != "build":
            options = {"num_epochs": 1, "use_cached": action == "read-cached"}
            collections.deque(side_textmix.batches(name, data.PAIR_LENGTHS, **options), maxlen=0)
    finally:
        done.set()
    return peak[0]


def churn(work: Path) -> list[list[float]]:
    """Returns the `usage` while 1,000 iterators of 100 datasets are made, read and dropped."""
    name, found = definitions.wide(textmix, work, 2), []
    for number in range(1, 101):
        dataset = textmix.get_dataset(name, **side_textmix.options(data.PAIR_LENGTHS))
        for _ in range(10):
            next(iter(dataset))
        if number % 10 == 0:
            gc.collect()
            found.append(timing.usage())
    return found


if __name__ == "__main__":
    timing.serve(globals())
