"""What a pinned run consists of, and how it is played and summed up."""

import dataclasses
import hashlib
import itertools
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import textmix
from tests.released.format3 import data

DIGESTS = data.FOLDER / "digests.json"
LENGTH = 24
COUNTS = ("examples", "tokens", "tokens_cut", "examples_dropped")


@dataclasses.dataclass
class Restart:
    """Saves, and restores into new loaders of another task or mixture, with `allow_changes`."""

    provider: Callable


@dataclasses.dataclass
class Run:
    """A run that is saved between its `history` and its `future`.

    An event of either is a number of batches to take, a `Restart`, or a function of a loader.

    Attributes:
      provider: Makes the task or mixture, from a `data.Store`.
      options: The loader's arguments, beside those of `arguments`.
      hosts: How many there are. With `only_host`, the others are left out.
      origin: The folder of a save of an earlier format, from which the run starts.
      restored_as: Makes the provider that restores the save, if that is not the one that saved it.
    """

    provider: Callable
    options: dict = dataclasses.field(default_factory=dict)
    history: Sequence = (5,)
    future: Sequence = (45,)
    hosts: int = 1
    only_host: int | None = None
    origin: Path | None = None
    restored_as: Callable | None = None

    @property
    def saving_provider(self):
        restarts = [event for event in self.history if isinstance(event, Restart)]
        return restarts[-1].provider if restarts else self.provider


def made(provider, store):
    """Returns a task or mixture, with no cache directory but those that it asks for."""
    textmix.set_global_cache_dirs([])
    with textmix.testing.temporary_registry():
        return provider(store)


def lengths_of(provider):
    keys = ("inputs", "targets", "chosen", "rejected")
    return {key: LENGTH for key in keys if key in provider.output_features}


def arguments(provider, options):
    return {
        "sequence_length": lengths_of(provider),
        "feature_converter": textmix.DecoderFeatureConverter(),
        "batch_size": 16,
        "seed": 3,
        **options,
    }


def short_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def digest(batch):
    """Returns a digest of a batch's or an example's names, types, shapes and values."""
    if isinstance(batch, dict):
        return short_digest({key: digest(part) for key, part in batch.items()})
    array = np.asarray(batch)
    if array.dtype.kind in "OS":
        return short_digest(repr(array.tolist()))
    return short_digest([array.dtype.name, array.shape, array.tobytes().hex()])


def summary(digests):
    """Joins digests in ranges that double, so that a failure shows about where it begins."""
    ranges = {}
    start = 0
    while start < len(digests):
        stop = min(max(4 * start, 1), len(digests))
        ranges[f"{start}:{stop}"] = short_digest(digests[start:stop])
        start = stop
    return ranges


class Player:
    """The loaders of a run's hosts, in step."""

    def __init__(self, run, store, provider):
        self._run = run
        self._store = store
        self._digests = []
        self.loaders = self._loaders(provider)

    def _loaders(self, provider):
        run = self._run
        provider = made(provider, self._store)
        options = arguments(provider, run.options)
        hosts = range(run.hosts) if run.only_host is None else [run.only_host]
        shards = [textmix.ShardInfo(host, run.hosts) for host in hosts]
        return [textmix.Loader(provider, shard_info=shard, **options) for shard in shards]

    def play(self, events):
        for event in events:
            if isinstance(event, int):
                for batches in itertools.islice(zip(*self.loaders, strict=True), event):
                    self._digests.append(list(map(digest, batches)))
            elif isinstance(event, Restart):
                self._restart(event.provider)
            else:
                for loader in self.loaders:
                    event(loader)

    def _restart(self, provider):
        folder = Path(tempfile.mkdtemp(dir=self._store.root))
        self.save(folder)
        self.close()
        self.loaders = self._loaders(provider)
        self.restore(folder, allow_changes=True)

    def save(self, folder):
        for loader in self.loaders:
            loader.save(folder)

    def restore(self, folder, **options):
        for loader in self.loaders:
            if self._run.only_host is None:
                loader.restore(folder, **options)
            else:
                (path,) = folder.glob("loader-step-*.json")
                loader.set_state(json.loads(path.read_bytes()), **options)

    def _places(self):
        """Returns a digest of where the last batch's examples are from, if that can be traced."""
        places = []
        for loader in self.loaders:
            try:
                segments = loader.explain()
            except textmix.TextmixError:
                return None
            for segment in segments:
                name = segment.path and Path(segment.path).name
                places.append([segment.task, segment.epoch, name, segment.line, segment.row])
        return short_digest(places)

    def outcome(self):
        """Returns what the batches so far have been, as JSON data."""
        counts = {}
        for loader in self.loaders:
            for task, stats in loader.stats()["tasks"].items():
                before = counts.get(task, [0] * len(COUNTS))
                counts[task] = [
                    sum(pair) for pair in zip(before, map(stats.get, COUNTS), strict=True)
                ]
        return {
            "batches": summary(self._digests),
            "step": self.loaders[0].step,
            "counts": counts,
            "places": self._places(),
        }

    def close(self):
        for loader in self.loaders:
            loader.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def from_the_start(run, store, save_to=None):
    """Plays a run's history and its future."""
    with Player(run, store, run.provider) as player:
        if run.origin:
            player.restore(run.origin)
        player.play(run.history)
        if save_to:
            player.save(save_to)
        player.play(run.future)
        return player.outcome()


def from_its_save(run, store, folder):
    """Plays a run's future."""
    with Player(run, store, run.restored_as or run.saving_provider) as player:
        player.restore(folder)
        player.play(run.future)
        return player.outcome()


def taken(iterator, count):
    """Returns what the next elements of a dataset are, as JSON data."""
    return {"batches": summary(list(map(digest, itertools.islice(iterator, count))))}


def cached_examples(task):
    options = {"sequence_length": lengths_of(task), "use_cached": True}
    return taken(textmix.get_dataset(task, **options).as_numpy_iterator(), 1000)


def pinned(section, name):
    return json.loads(DIGESTS.read_bytes())[section][name]


def pinned_among(section, names):
    """Returns those of some runs that a section has. Other tests hold the corrected ones."""
    digests = json.loads(DIGESTS.read_bytes())[section]
    return [name for name in names if name in digests]
