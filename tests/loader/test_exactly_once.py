"""Whatever happens to a finite run, each token comes once an epoch, and the counts are exact.

For a long run, set `TEXTMIX_TEST_SEEDS=500`.
"""

import collections
import copy
import os
import random

import pytest

import textmix
from tests.loader.changing import ChangingFiles
from tests.loader.numbered import document_of, global_rows, hosts, stored_task, task_of, tokens
from tests.registry.test_subsets import copies_of
from textmix import Mixture, Packing

PACKINGS = [
    Packing("concat"),
    Packing("best_fit"),
    Packing("in_order", align=2),
    Packing("best_fit", window=5, max_segments=3),
]
TURNS = 7
SEEDS = int(os.environ.get("TEXTMIX_TEST_SEEDS", "16"))


class Run:
    """A run whose hosts are killed again and again. It remembers what the saved steps held."""

    def __init__(self, seed, folder):
        self.chance = random.Random(seed)
        self.folder = folder
        self.options = {
            "packing": PACKINGS[seed % 4],
            "use_cached": seed % 7 != 0,
            "num_epochs": 3,
            "seed": seed,
        }
        self.documents = {}
        self.files = None  # Those of the task "a", if they change.
        if self.options["use_cached"]:
            self.files = ChangingFiles(self.chance, folder, self.documents)
        for name in "bc" if self.files else "abc":
            longest = self.chance.choice([5, 60])
            lengths = [self.chance.randint(1, longest) for _ in range(self.chance.randint(3, 150))]
            self.documents |= stored_task(name, lengths, folder)
        self.caps = {name: self.chance.randint(1, 4) for name in "abc"}
        self.excluded = {}  # From each id to the step at which it was excluded.
        self.batches = []
        self.skipped = []
        self.versions = []  # Of "a": the step and the epoch of each join, and the documents.
        self.saved = [], [], []
        self.is_pruned = False
        self.loaders = []
        self.tasks = {}
        self.last_stage = 0
        self.subsets = {name: self.subset(name) for name in "abc" if self.chance.random() < 0.4}
        self.names = {name: f"{name}_part" if name in self.subsets else name for name in "abc"}

    def subset(self, name):
        """Without an `id`, a document that moves is drawn anew, so it then states no share."""
        has_shares = name != "a" or self.files is None or self.files.has_ids
        return {
            "where": self.chance.choice([None, [[("targets_tokens", ">", 2)]]]),
            "fraction": self.chance.choice([None, 0.6]) if has_shares else None,
            "repeats": self.chance.choice([None, 2, 1.5 if has_shares else 3]),
        }

    def task(self, name):
        task = textmix.TaskRegistry.get(name).replace(exclude=sorted(self.excluded))
        if name in self.subsets:
            task = task.subset(self.names[name], **self.subsets[name])
        self.tasks[name] = task  # Going back needs a subset that the mixture has lost.
        return task

    def copies(self, name):
        """Returns how often a document comes in an epoch."""
        levels = [self.subsets[name[0]]] if name[0] in self.subsets else []
        return copies_of({"id": name, "targets": self.documents[name]}, levels)

    def rates(self, names):
        return {self.names[name]: self.chance.choice([0.1, 1, 5]) for name in names}

    def stages(self, names, tasks):
        """Returns some stages that begin soon, of which the last has all the tasks."""
        steps = self.chance.sample(range(1, 8), self.chance.choice([0, 1, 2]))
        stages = {}
        for step in sorted(steps):
            named = names if step == max(steps) else names[-1:]
            rates = self.rates(named).items()
            stages[len(self.batches) + step] = {tasks[name]: rate for name, rate in rates}
        self.last_stage = max(stages, default=0)
        return stages

    def with_ids(self):
        has_ids = self.files is None or self.files.has_ids
        return sorted(name for name in self.documents if has_ids or name[0] != "a")

    def restart(self, names, workers):
        for loader in self.loaders:
            loader.close()
        self.batches, self.skipped, self.versions = map(copy.copy, self.saved)
        self.excluded = {name: min(step, len(self.batches)) for name, step in self.excluded.items()}
        for name in self.chance.sample(self.with_ids(), self.chance.randint(0, 2)):
            self.excluded.setdefault(name, len(self.batches))

        tasks = {self.names[name]: self.task(name) for name in names}
        mixture = Mixture(
            self.chance.choice(["one", "other"]),
            {tasks[name]: rate for name, rate in self.rates(names).items()},
            rate_unit=self.chance.choice(["tokens", "examples"]),
            stages=self.stages(names, tasks),
            stage_unit="steps",
            max_epochs={self.names[name]: self.caps[name] for name in names},
        )
        shape = {"length": self.chance.choice([12, 20]), "batch_size": self.chance.choice([12, 24])}
        count = 1 if workers else self.chance.choice([1, 2, 3, 4])
        self.loaders = hosts(mixture, count, workers=workers, **self.options, **shape)
        for loader in self.loaders:
            loader.restore(self.folder / "saves", missing_ok=True, allow_changes=True)
            assert loader.step == len(self.batches)

        if self.files and "a" in names:
            own = self.names["a"]
            joins = [change.get("joins", {}).get(own) for change in loader.get_state()["log"]]
            epoch = max((join["epochs"].get(own, 0) for join in joins if join), default=None)
            self.versions.append((len(self.batches), epoch, self.files.present))

    def save(self, is_killed):
        """A kill leaves out the last host. Returns whether the others have all the lanes."""
        hosts = len(self.loaders)
        for loader in self.loaders[: hosts - is_killed]:
            loader.save(self.folder / "saves")
        lanes = self.loaders[0].get_state()["settings"]["lanes"]
        is_whole = (hosts - is_killed) * lanes > hosts * (lanes - 1)
        if is_whole:
            self.saved = [*self.batches], [*self.skipped], [*self.versions]
        return is_whole

    def is_past_the_last_join(self):
        """Says whether, in the last batch, each lane had only later epochs of "a"."""
        _, epoch, _ = self.versions[-1]
        lanes = self.loaders[0].get_state()["settings"]["lanes"]
        rows = len(self.batches[-1])
        epochs = collections.defaultdict(list)
        for host, loader in enumerate(self.loaders):
            for segment in (each for each in loader.explain() if each.task == self.names["a"]):
                row = host * rows // len(self.loaders) + segment.row
                epochs[row * lanes // rows].append(segment.epoch)
        return len(epochs) == lanes and min(map(min, epochs.values())) > epoch

    def may_prune(self, names):
        """The manual allows it if the run has the newest version, and has left the others."""
        if not self.files or "a" not in names:
            return False
        steps = len(self.batches)
        self.read(1)
        has_joins = self.versions[-1][1] is not None
        return not has_joins or (len(self.batches) > steps and self.is_past_the_last_join())

    def times_due(self, name):
        """Returns how often a document must come, or None if it has left the corpus for a time."""
        epochs = min(self.caps[name[0]], 3)
        if name[0] != "a" or not self.files:
            return epochs
        is_in = [name in documents for _, _, documents in self.versions]
        if is_in != sorted(is_in) or not any(is_in):
            return None
        _, first_epoch, _ = self.versions[is_in.index(True)]
        return epochs - (first_epoch or 0)

    def call(self, method, *arguments, **options):
        for loader in self.loaders:
            getattr(loader, method)(*arguments, **options)

    def read(self, steps):
        self.batches += global_rows(self.loaders, steps)

    def skip(self, steps):
        if len(self.batches) == len(self.saved[0]):
            return  # The save may hold this skip already, and then it counts once.
        if len(self.batches) < self.last_stage:
            return  # No stage begins in a skip, so it would pass over other batches than the next.
        self.skipped += global_rows(self.loaders, steps)
        self.call("seek", len(self.batches))
        self.call("skip", steps)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, SEEDS))]
)
def test_random_changes_kills_hosts_and_workers_give_every_token_exactly_once(seed, tmp_path):
    run = Run(seed, tmp_path)
    chance = run.chance
    for turn in range(TURNS):
        is_last = turn == TURNS - 1
        names = "abc" if is_last else chance.sample("abc", chance.randint(1, 3))
        run.restart(names, workers=2 if seed < 4 and turn == 2 else 0)
        run.read(chance.randint(0, 3))
        run.call("set_rates", run.rates(names if is_last else names[:2]))
        run.read(chance.randint(0, 2))
        if chance.random() < 0.3:
            run.call("set_shape", batch_size=12, sequence_length={"targets": 16})
        if chance.random() < 0.3:
            run.skip(chance.randint(1, 2))
        run.read(None if is_last else chance.randint(0, 2))
        if is_last:
            break

        may_prune = run.may_prune(names)
        is_saved = run.save(is_killed=chance.random() < 0.25)
        global_rows(run.loaders, 2)  # These are lost in a kill.
        if may_prune and is_saved:
            run.files.prune()
            run.is_pruned |= run.versions[-1][1] is not None
        for _ in range(chance.choice([0, 1, 1, 2]) if run.files else 0):
            run.files.change_and_build()

    given = collections.Counter(tokens(run.batches))
    drawn = given + collections.Counter(tokens(run.skipped))
    for name, document in run.documents.items():
        copies = run.copies(name)
        assert all(drawn[token] <= min(run.caps[name[0]], 3) * copies for token in document), name
        if name in run.excluded:
            assert not set(document).intersection(tokens(run.batches[run.excluded[name] :]))
        elif times := run.times_due(name):
            assert all(drawn[token] == times * copies for token in document), name

    stops = [step for step, _, _ in run.versions[1:]] + [None]
    for (start, _, present), stop in zip(run.versions, stops, strict=False):
        held = {document_of(token) for token in tokens(run.batches[start:stop])}
        assert {name for name in held if name[0] == "a"} <= present

    stats = [loader.stats() for loader in run.loaders]
    last_tokens = {document[-1] for document in run.documents.values()}
    for name in "abc":
        counts = [each["tasks"][run.names[name]] for each in stats]
        own = {token: count for token, count in given.items() if task_of(token) == name}
        assert sum(each["tokens"] for each in counts) == sum(own.values())
        examples = sum(count for token, count in own.items() if token in last_tokens)
        assert sum(each["examples"] for each in counts) == examples

    if run.is_pruned:
        return
    sought = chance.sample(run.with_ids(), 5)
    segments = run.loaders[-1].find(sought)
    held = [token for s in segments for token in run.batches[s.step][s.row][s.start : s.stop]]
    assert sorted(held) == sorted(t for t in given.elements() if document_of(t) in sought)
