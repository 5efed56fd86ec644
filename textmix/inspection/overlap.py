"""Finds the evaluation examples whose text also occurs in the training data."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tqdm

from textmix.compiler.tasks import labelled
from textmix.core import columns, dtypes, providers
from textmix.core.blocks import DOCUMENT, PLACE, Block
from textmix.core.errors import TextmixError
from textmix.core.functions import unwrapped
from textmix.definitions import TaskDefinition, source_pipeline
from textmix.inspection import ngrams
from textmix.preprocessors.pipeline import Pipeline
from textmix.readers import document_ids
from textmix.readers.chunks import Location
from textmix.registry import statistics
from textmix.runtime import threads
from textmix.vocabularies.passthrough import PassThroughVocabulary

Documents = dict[int, int]  # From each one's `PLACE` to its `DOCUMENT`.


class TaskText:
    """The text of a task's output features, from just before `tokenize`.

    Where another step makes the tokens, as `chat` does, they are decoded again, which is slower.
    The task's excluded documents are left out. `with_ids` lets `ids` name the others.
    """

    def __init__(self, task: TaskDefinition, split: str, with_ids: bool = False):
        providers.check_split(task, split)
        self.name = task.name
        self.split = split
        self._features = {k: f for k, f in task.output_features.items() if not f.aligned_with}
        with labelled(task.name, split):
            pipeline = source_pipeline(task, split)
        if with_ids or task.exclude is not None:
            pipeline = pipeline.with_ids(task.id_field)
        if task.exclude is not None:
            pipeline = pipeline.then(task._exclusions().step(pipeline.schema))
        for step in [*task._steps(True, None), *task._steps(False, None)]:
            if unwrapped(step.function) in statistics.TOKENIZERS or self._is_tokenized(pipeline):
                break
            pipeline = pipeline.apply([step])
        self._keys = [
            key
            for key, kind in self._dtypes(pipeline).items()
            if kind == dtypes.string
            or not isinstance(self._features[key].vocabulary, PassThroughVocabulary)
        ]
        if not self._keys:
            raise TextmixError(
                f"{pipeline.label}none of {list(self._features)} is text, or has a vocabulary that "
                "can decode it. Compare the task that holds the original text."
            )
        if with_ids and not pipeline.has_ids:
            raise TextmixError(
                f"{pipeline.label}its documents' ids are unknown, so they cannot be listed. That "
                "is so behind a source or step that works on a tf.data.Dataset, or joins documents."
            )
        self._plan = pipeline.one_pass()

    def _dtypes(self, pipeline: Pipeline) -> dict[str, Any]:
        spec = pipeline.schema.spec if isinstance(pipeline.schema.spec, dict) else {}
        return {key: spec[key].dtype for key in self._features if hasattr(spec.get(key), "dtype")}

    def _is_tokenized(self, pipeline: Pipeline) -> bool:
        kinds = self._dtypes(pipeline)
        ids = [
            key for key, kind in kinds.items() if kind.is_integer and pipeline.schema.spec[key].rank
        ]
        return len(ids) == len(self._features)

    def blocks(self) -> Iterator[Block]:
        return (block for block, _ in self._plan.open())

    def texts(self, block: Block) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Yields each feature's texts, and the index of each text's example."""
        for key in self._keys:
            column = block[key]
            owners = np.arange(len(block))
            while pa.types.is_large_list(column.type):
                if pa.types.is_integer(column.type.value_type):
                    decode = self._features[key].vocabulary.decode
                    column = pa.array(map(decode, column.to_pylist()), pa.large_binary())
                else:
                    owners = np.repeat(owners, columns.lengths(column))
                    column = columns.values(column)
            if pa.types.is_large_binary(column.type):
                yield column, owners

    def locate(self, place: int) -> "Place":
        location = self._plan.locate(place) if self._plan.locate else None
        if isinstance(location, Location):
            return Place(self.name, location.path, location.number)
        return Place(self.name, None, None)

    def ids(self, documents: Documents) -> list[str]:
        """Returns the ids of some documents in the task's order, each once."""
        locate: Any = self._plan.locate
        places = sorted(documents)
        bar = tqdm.tqdm(places, self.name, unit=" ids", delay=1, leave=False, disable=None)
        ids = [locate(place).id for place in bar]

        for place, text, hashed in zip(places, ids, document_ids.hashes(ids).tolist(), strict=True):
            is_one_line = bool(text.strip()) and "\n" not in text and "\r" not in text
            if not is_one_line or hashed != documents[place]:
                raise TextmixError(
                    f"Task {self.name!r}: the id {text!r:.80} cannot be a line of UTF-8 text, so "
                    "no file could exclude it. Choose another id_field."
                )
        return list(dict.fromkeys(ids))


class Place(NamedTuple):
    """Where an example is. `line` is the record's number in a format without lines."""

    task: str
    path: str | None
    line: int | None


@dataclasses.dataclass(frozen=True)
class Match:
    """An evaluation example that shares text with the training data.

    Attributes:
      index: Its index in its split, from 0.
      evaluation: Where it is.
      training: The training example in which most of the shared runs were first seen.
      share: The share of its runs of words that are somewhere in the training data.
      words: The first run that it shares with that training example.
    """

    index: int
    evaluation: Place
    training: Place
    share: float
    words: str


@dataclasses.dataclass(frozen=True)
class Overlap:
    """The findings for one split. `too_short` counts examples with too few words to compare."""

    task: str
    split: str
    examples: int
    too_short: int
    matches: list[Match]


class Findings(NamedTuple):
    """`documents` has, for each training task, all those that match."""

    splits: list[Overlap]
    documents: list[Documents]


def _scan(index: ngrams.Index, training: Sequence[TaskText]) -> tuple[np.ndarray, list[Documents]]:
    """Returns for each run the training task and the place that first hold it, or -1 twice.

    With that come each task's documents that hold any run.
    """

    def search(task: TaskText, block: Block) -> list[tuple[np.ndarray, np.ndarray]]:
        hits = [(owners, *index.search(texts)) for texts, owners in task.texts(block)]
        return [(runs, block.meta[owners[texts]]) for owners, texts, runs in hits]

    seen = np.full((index.size, 2), -1)
    matching = []
    for number, task in enumerate(training):
        documents: Documents = {}
        jobs = ((functools.partial(search, task, block), len(block)) for block in task.blocks())
        with tqdm.tqdm(desc=task.name, unit=" examples", delay=1, leave=False, disable=None) as bar:
            for hits, count in threads.in_parallel(jobs, threads.lookahead(1)):
                bar.update(count)
                for runs, meta in hits:
                    places = meta[:, PLACE]
                    documents.update(meta[:, [PLACE, DOCUMENT]].tolist())
                    runs, first = np.unique(runs, return_index=True)
                    new = seen[runs, 0] < 0
                    seen[runs[new], 0] = number
                    seen[runs[new], 1] = places[first[new]]
        matching.append(documents)
    return seen, matching


def find(training: Sequence[TaskText], evaluation: Sequence[TaskText], words: int) -> Findings:
    """Holds the evaluation splits in memory, and reads the training data once."""
    places: list[Any] = []
    texts = []
    owners = []
    ends = [0]
    for task in evaluation:
        for block in task.blocks():
            for column, examples in task.texts(block):
                texts += column.to_pylist()
                owners += (examples + len(places)).tolist()
            places += block.meta[:, PLACE].tolist()
        ends.append(len(places))
    index = ngrams.Index(texts, words)
    example_of = np.array(owners, np.int64)[index.texts]
    totals = np.bincount(example_of, minlength=len(places))
    first_seen, matching = _scan(index, training)
    seen = first_seen[index.runs]
    shared = collections.defaultdict(list)
    for position in np.flatnonzero(seen[:, 0] >= 0):
        shared[int(example_of[position])].append(position)

    def match(task: TaskText, first: int, example: int) -> Match:
        holders = list(map(tuple, seen[shared[example]].tolist()))
        number, place = best = collections.Counter(holders).most_common(1)[0][0]
        return Match(
            example - first,
            task.locate(places[example]),
            training[number].locate(place),
            len(holders) / int(totals[example]),
            index.words(int(shared[example][holders.index(best)])),
        )

    splits = [
        Overlap(
            task.name,
            task.split,
            stop - start,
            int(np.count_nonzero(totals[start:stop] == 0)),
            [match(task, start, example) for example in range(start, stop) if example in shared],
        )
        for task, start, stop in zip(evaluation, ends, ends[1:], strict=False)
    ]
    return Findings(splits, matching)
