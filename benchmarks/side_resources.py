"""textmix's use of memory, threads, files and the interpreter lock. These need Linux."""

import collections
import gc
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import textmix
from benchmarks import data, definitions, side_textmix, timing

_SAMPLES_A_SECOND = 200


def _private_megabytes() -> float:
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def peak_memory(work: Path, action: str, copies: str) -> float:
    """Returns the peak of the whole process while it builds a cache, or reads one epoch."""
    name, peak, done = definitions.pairs(textmix, work, int(copies)), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], _private_megabytes())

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


def _pool_seconds() -> float:
    pool = [each for each in threading.enumerate() if each.name.startswith("textmix_")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident or 0)) for each in pool)


def serial_share(work: Path) -> dict[str, float]:
    """Returns the shares of `pairs`' CPU time that hold the lock, and that are outside the pool.

    The pool has one thread, so that a holder of the lock seldom waits for a core. The ceiling is
    the speed at which the lock would always be held.
    """
    os.environ["TEXTMIX_THREADS"] = "1"
    batches = side_textmix.batches(definitions.pairs(textmix, work), data.PAIR_LENGTHS)
    next(batches)
    timing.consume(batches, timing.WARM_UP_SECONDS)
    cpu, pool, start = time.process_time(), _pool_seconds(), time.perf_counter()
    speed = timing.consume(batches, 5)
    cpu, pool, wall = time.process_time() - cpu, _pool_seconds() - pool, time.perf_counter() - start
    out, seconds = work / "lock.txt", 8
    flags = f"--gil --nonblocking -f raw -r {_SAMPLES_A_SECOND} -d {seconds} -p {os.getpid()}"
    command = [
        str(Path(sys.executable).with_name("py-spy")),
        "record",
        *flags.split(),
        "-o",
        str(out),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        while spy.poll() is None:
            timing.consume(batches, 0.1)
        report = re.search(r"Errors: (\d+)", spy.communicate()[0])
    samples = sum(int(line.rpartition(" ")[2]) for line in out.read_text().splitlines())
    held = (samples + int(report[1] if report else 0)) / _SAMPLES_A_SECOND / seconds
    return {"lock": held * wall / cpu, "outside": 1 - pool / cpu, "ceiling": speed / held}


def _usage() -> list[float]:
    gc.collect()
    counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
    return [round(_private_megabytes()), *counts]


def soak(work: Path, minutes: str = "20") -> list[list[float]]:
    """Returns megabytes, threads and open files, after each tenth of an endless run."""
    batches = side_textmix.batches(definitions.pairs(textmix, work), data.PAIR_LENGTHS)
    return [[round(timing.consume(batches, float(minutes) * 6), 1), *_usage()] for _ in range(10)]


def churn(work: Path) -> list[list[float]]:
    """Returns the same while 1,000 iterators of 100 datasets are made, read once and dropped."""
    name, found = definitions.wide(textmix, work, 2), []
    for number in range(1, 101):
        dataset = textmix.get_dataset(name, **side_textmix.options(data.PAIR_LENGTHS))
        for _ in range(10):
            next(iter(dataset))
        if number % 10 == 0:
            found.append(_usage())
    return found


if __name__ == "__main__":
    timing.serve(globals())
