"""Few-shot examples: a source that adds solved examples, and a step that writes the prompt."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from textmix import files, fingerprints
from textmix.core.errors import TextmixError, check_positive, choices
from textmix.preprocessors.mapping import map_over_dataset
from textmix.readers.chunks import Listing
from textmix.registry import shots
from textmix.sources.base import DataSource
from textmix.sources.function import FunctionDataSource
from textmix.tfdata import extending
from textmix.vocabularies.base import whole_number

Preprocessors = Iterable[Callable[[tf.data.Dataset], tf.data.Dataset]]


def _applied(steps: Preprocessors, dataset: tf.data.Dataset) -> tf.data.Dataset:
    for step in steps:
        dataset = step(dataset)
    return dataset


class FewshotDataSource(FunctionDataSource):
    """Gives each example of a source as `eval`, with `num_shots` training examples as `train`.

    Unshuffled, an example gets the same shots for any seed and sharding. It is never among them.

    Args:
      original_source: The source of both.
      num_shots: How many training examples each gets. With 0, there is no `train`.
      train_preprocessors: Applied to the shots.
      eval_preprocessors: Applied to the examples.
      train_split: The split that the shots come from.
      train_feature_keys: The features that the shots keep.
      shuffle_buffer_size: How many training examples the shots are drawn from at a time.
      eval_on_fixed_exemplars: Whether all examples of the other splits get the same shots.
    """

    def __init__(
        self,
        original_source: DataSource,
        num_shots: int,
        train_preprocessors: Preprocessors = (),
        eval_preprocessors: Preprocessors = (),
        train_split: str = "train",
        train_feature_keys: Iterable[str] = ("inputs", "targets"),
        shuffle_buffer_size: int = 1000,
        eval_on_fixed_exemplars: bool = False,
    ):
        super().__init__(self._paired, (), caching_permitted=original_source.caching_permitted)
        check_positive("shuffle_buffer_size", shuffle_buffer_size)
        self._original = original_source
        self._num_shots = whole_number("num_shots", num_shots)
        self._train_steps = tuple(train_preprocessors)
        self._eval_steps = tuple(eval_preprocessors)
        self._train_split = train_split
        self._keys = tuple(train_feature_keys)
        self._buffer = shuffle_buffer_size
        self._fixed = eval_on_fixed_exemplars

    @property
    def splits(self) -> Sequence[str]:
        return self._original.splits

    def _records(self, split: str, shuffle: bool, seed: int) -> tf.data.Dataset:
        return self._original.get_dataset(split=split, shuffle=shuffle, seed=seed)

    def _to_examples(self, records: tf.data.Dataset) -> tf.data.Dataset:
        return _applied(self._eval_steps, records)

    def _to_shots(self, records: tf.data.Dataset) -> tf.data.Dataset:
        dataset = _applied(self._train_steps, records)
        schema = extending.schema_of(dataset)
        for key in self._keys:
            schema.feature(key, "train_feature_keys")
        return dataset.map(lambda example: {key: example[key] for key in self._keys})

    def _check_shots(self) -> None:
        if self._train_split not in self.splits:
            hint = choices(self._train_split, self.splits, "splits")
            raise TextmixError(f"There is no train_split {self._train_split!r}. {hint}")
        records = self._records(self._train_split, False, 0)
        if not list(records.take(1)) or not list(self._to_shots(records).take(1)):
            raise TextmixError(
                f"The split {self._train_split!r} has no examples to serve as shots. Check its "
                "files and train_preprocessors."
            )

    def _shot_records(self, shuffle: bool, seed: int) -> tf.data.Dataset:
        return self._records(self._train_split, shuffle, seed).shuffle(self._buffer, seed)

    def _paired(self, split: str, shuffle_files: bool, seed: int = 0) -> tf.data.Dataset:
        seed = seed if shuffle_files else 0
        records = self._records(split, shuffle_files, seed)
        if not self._num_shots:
            return tf.data.Dataset.zip({"eval": self._to_examples(records)})

        self._check_shots()
        shot_seed = seed + shuffle_files  # With the same, the shots would follow the examples.
        if split == self._train_split:
            return self._paired_with_others(records, shuffle_files, shot_seed)

        if self._fixed:
            stream = self._to_shots(self._shot_records(False, 0))
            first_shots = next(iter(stream.repeat().ragged_batch(self._num_shots)))
            batches = tf.data.Dataset.from_tensors(first_shots).repeat()
        else:
            stream = self._to_shots(self._shot_records(shuffle_files, shot_seed))
            batches = stream.repeat().ragged_batch(self._num_shots)
        return tf.data.Dataset.zip({"eval": self._to_examples(records), "train": batches})

    def _paired_with_others(
        self, records: tf.data.Dataset, shuffle: bool, seed: int
    ) -> tf.data.Dataset:
        examples = shots.with_origins(records, self._to_examples)
        stream = shots.with_origins(self._records(self._train_split, shuffle, seed), self._to_shots)
        if examples is not None and stream is not None:
            # These steps treat each record on its own, so the shuffle may as well follow them.
            shuffled = functools.partial(stream.shuffle, self._buffer, seed)
            return shots.paired_by_origin(examples, shuffled, self._num_shots)

        def to_shuffled_shots(part: tf.data.Dataset) -> tf.data.Dataset:
            return self._to_shots(part.shuffle(self._buffer, seed))

        return shots.paired_by_parts(records, self._to_examples, to_shuffled_shots, self._num_shots)

    def _contents(
        self, split: str, listing: Listing | None = None
    ) -> tuple[Sequence[files.File], str]:
        splits = [split, *[self._train_split] * bool(self._num_shots)]
        contents = [self._original._contents(each) for each in splits]
        steps = [self._train_steps, self._eval_steps]
        options = [self._num_shots, self._keys, self._buffer, self._fixed]
        digest = fingerprints.digest([[rest for _, rest in contents], steps, options])
        return [file for held, _ in contents for file in held], digest

    def _revision(self, split: str) -> tuple[int, str]:
        if self._num_shots and split == self._train_split:
            return 2, "an example could be among its own shots"
        return super()._revision(split)


def fewshot_preprocessor(
    ds: tf.data.Dataset,
    inputs_prefix: str = "",
    targets_prefix: str = "",
    example_separator: str = "\n\n",
    prompt: str = "",
    reverse: bool = False,
) -> tf.data.Dataset:
    """Writes the shots of a `FewshotDataSource` before each example's `inputs`.

    If an example holds a list of inputs, one for each candidate answer, it becomes that many
    examples, with the same shots.

    Args:
      ds: Examples with `eval`, and perhaps `train`.
      inputs_prefix: Comes before each input.
      targets_prefix: Comes after each input. After the last, its trailing whitespace is left off,
        because a tokenizer joins a space to the word that follows.
      example_separator: Comes after the prompt and after each shot.
      prompt: Comes first.
      reverse: Whether to write the shots from the last to the first.
    """
    spec = extending.schema_of(ds).feature("eval", "fewshot_preprocessor")

    @map_over_dataset
    def with_shots(example: Mapping[str, Any]) -> dict[str, Any]:
        text = prompt + example_separator if prompt else ""
        if "train" in example:
            train = example["train"]
            solved = inputs_prefix + train["inputs"] + targets_prefix + train["targets"]
            text += tf.strings.reduce_join(
                (solved[::-1] if reverse else solved) + example_separator
            )
        inputs = text + inputs_prefix + example["eval"]["inputs"] + targets_prefix.rstrip()
        return {**example["eval"], "inputs": inputs}

    if "inputs" not in spec:
        hint = choices("inputs", spec, "features")
        raise TextmixError(f"fewshot_preprocessor needs 'inputs'. {hint} Use eval_preprocessors.")
    return with_shots(ds).unbatch() if spec["inputs"].rank else with_shots(ds)
