"""Ready tasks: from files and a model's tokenizer to the tokens that the model expects."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from textmix.core.errors import TextmixError, choices
from textmix.core.functions import parameters
from textmix.files import Patterns
from textmix.preprocessors import eos, fields, lengths, token_columns, tokens
from textmix.preprocessors.conversations import chat
from textmix.preprocessors.conversations.role_format import RoleFormat
from textmix.preprocessors.placeholder import CacheDatasetPlaceholder
from textmix.registry.registries import TaskRegistry
from textmix.registry.task import Function, Task
from textmix.sources import by_ending
from textmix.sources.base import DataSource
from textmix.sources.by_ending import Splits
from textmix.sources.csv import CsvDataSource
from textmix.sources.text import TextLineDataSource
from textmix.sources.tokens import TokenArrayDataSource, TokenSource
from textmix.vocabularies.base import Vocabulary
from textmix.vocabularies.feature import ContinuousFeature, Feature
from textmix.vocabularies.huggingface import HuggingFaceVocabulary

Files = Patterns | Mapping[str, Patterns] | DataSource

_LOSS_MASK = {"loss_mask": ContinuousFeature(aligned_with="targets")}


class _Options:
    """A ready task's further arguments. Each goes to those of its parts that take it.

    So an error's advice, such as "Pass encoding=...", holds for a ready task too.
    """

    def __init__(self, given: Mapping[str, Any]):
        self.given = given
        self._known: set[str] = set()

    def of(self, part: Callable[..., Any], skipped: int) -> dict[str, Any]:
        """Returns the arguments for a part, whose first few parameters are not the user's."""
        names = parameters(part)[skipped:]
        self._known.update(names)
        return {name: value for name, value in self.given.items() if name in names}

    def refuse_others(self) -> None:
        for name in self.given:
            if name not in self._known:
                raise TextmixError(
                    f"there is no argument {name!r} for these files and this vocabulary. A source "
                    "or a Vocabulary that you make yourself takes its own arguments. "
                    f"{choices(name, self._known, 'arguments')}"
                )


@contextlib.contextmanager
def _naming(task: str) -> Iterator[None]:
    try:
        yield
    except TextmixError as error:
        if str(error).startswith(f"Task {task!r}"):
            raise
        raise TextmixError(f"Task {task!r}: {error}") from error


def _vocabulary(given: Any, options: _Options) -> Vocabulary:
    if isinstance(given, Vocabulary):
        return given
    stated = options.of(HuggingFaceVocabulary, 1)
    vocabulary = HuggingFaceVocabulary(given, **stated)
    if implied := vocabulary._implied_tokens():
        stated.update(implied)
        return HuggingFaceVocabulary(given, **stated)
    return vocabulary


def _eos_id(vocabulary: Vocabulary) -> int:
    if vocabulary.eos_id is not None and vocabulary.eos_id >= 0:
        return vocabulary.eos_id
    remedy = "Give it one, as in PassThroughVocabulary(size, eos_id=...)."
    if isinstance(vocabulary, HuggingFaceVocabulary):
        remedy = (
            "Name the token that ends a document, as in HuggingFaceVocabulary(model, "
            f"eos_token=...). {choices('', vocabulary._model.special, 'special tokens')}"
        )
    raise TextmixError(f"{vocabulary!r} has no known EOS. {remedy}")


def _adds_bos(vocabulary: Vocabulary) -> bool:
    """Says whether the model's own tokenizer starts each text with BOS."""
    if not isinstance(vocabulary, HuggingFaceVocabulary) or vocabulary._leading_id is None:
        return False
    if vocabulary.bos_id is None:
        token = vocabulary._model.before_text[0]
        raise TextmixError(
            f"the tokenizer starts each text with {token!r}, but {vocabulary!r} has no BOS. Pass "
            f"bos_token={token!r} to it."
        )
    return True


def _record_source(files: Files, options: _Options, takes_lines: bool) -> DataSource:
    """Returns the source of a task whose files hold text."""
    if isinstance(files, DataSource):
        return files
    splits = by_ending.as_splits(files)
    source_class: Any = by_ending.source_class(splits)
    if issubclass(source_class, TokenSource):
        raise TextmixError("its files hold token ids. Use add_token_task.")
    if source_class is TextLineDataSource and not takes_lines:
        raise TextmixError(
            "a .txt file holds plain lines. Use add_text_task. If each line is JSON, pass "
            "textmix.JsonlDataSource({'train': pattern}) in place of the pattern."
        )
    return source_class(splits, **options.of(source_class, 1))


def _register(
    name: str,
    source: DataSource,
    features: Mapping[str, Feature],
    steps: Sequence[Function],
    options: _Options,
) -> Task:
    task_options = options.of(Task, 3)
    mark = CacheDatasetPlaceholder(**options.of(CacheDatasetPlaceholder, 2))
    options.refuse_others()

    own_steps = task_options.pop("preprocessors", None) or ()
    if callable(own_steps):
        raise TextmixError(f"preprocessors must be a list of functions: {own_steps!r}.")
    steps = [*own_steps, *steps]
    if source.caching_permitted:
        steps.append(mark)
    return TaskRegistry.add(name, source, features, steps, **task_options)


def add_text_task(
    name: str, files: Files, vocabulary: Vocabulary | Any, *, field: str = "text", **options: Any
) -> Task:
    """Registers and returns a task of documents, each tokenized and ended with EOS.

    A document starts with BOS if the model's tokenizer puts one there. Blank ones are dropped.

    Args:
      name: The task's.
      files: A pattern, a list of them, a dict of those by split, or a `DataSource`. The ending
        chooses the source: `.jsonl`, `.json`, `.parquet`, `.csv`, `.tsv`, or `.txt` for one
        document a line. An ending such as `.gz` may follow.
      vocabulary: A `Vocabulary`, or what `HuggingFaceVocabulary` takes, which is then loaded now.
      field: The field that holds the text.
      **options: Arguments of `Task`, of the source and of `HuggingFaceVocabulary`, and the cache
        mark's `keep`. `preprocessors` run first, on the records.
    """
    with _naming(name):
        arguments = _Options(options)
        source = _record_source(files, arguments, takes_lines=True)
        vocabulary = _vocabulary(vocabulary, arguments)
        _eos_id(vocabulary)

        features = {"targets": Feature(vocabulary, add_bos=_adds_bos(vocabulary))}
        steps: list[Any] = [
            fields.template(targets=f"{{{field}}}"),
            lengths.filter_blank,
            tokens.tokenize_and_append_eos,
        ]
        return _register(name, source, features, steps, arguments)


def add_chat_task(name: str, files: Files, vocabulary: Vocabulary | Any, **options: Any) -> Task:
    """Registers and returns a task of conversations or instructions, with loss on the answers.

    They are written with the model's chat template. If that ends an answer with no token on which
    a model could stop, each example ends with EOS.

    Args:
      name: The task's.
      files: As for `add_text_task`.
      vocabulary: As for `add_text_task`.
      **options: Arguments of `preprocessors.chat`, and those that `add_text_task` takes.
    """
    with _naming(name):
        arguments = _Options(options)
        source = _record_source(files, arguments, takes_lines=False)
        vocabulary = _vocabulary(vocabulary, arguments)
        steps: list[Any] = [functools.partial(chat.chat, **arguments.of(chat.chat, 2))]

        form = chat.format_of(Feature(vocabulary), **arguments.of(chat.format_of, 1))
        add_eos = form.text_stop is not None
        add_bos = isinstance(form, RoleFormat) and _adds_bos(vocabulary)
        if add_eos:
            _eos_id(vocabulary)
        if add_eos or add_bos:
            steps.append(eos.append_eos)

        features = {"targets": Feature(vocabulary, add_eos, add_bos=add_bos), **_LOSS_MASK}
        return _register(name, source, features, steps, arguments)


def _token_array_source(splits: Splits, vocabulary: Vocabulary, options: _Options) -> DataSource:
    """Returns the source that cuts flat files at EOS, and matrices into their rows."""
    stated = options.of(TokenArrayDataSource, 1)
    if any(stated.get(cut) is not None for cut in ("eos_id", "bos_id", "length")):
        return TokenArrayDataSource(splits, **stated)

    first = by_ending.first_file(splits)
    is_matrix = first and TokenArrayDataSource(first, **stated)._first_array("train").width
    if not is_matrix:
        stated["eos_id"] = _eos_id(vocabulary)
    return TokenArrayDataSource(splits, **stated)


def _token_source(
    files: Files, vocabulary: Vocabulary, options: _Options
) -> tuple[DataSource, DataSource | None]:
    """Returns the source of stored ids, and one that is quick to ask for its fields, if any is."""
    if isinstance(files, DataSource):
        return files, files
    splits = by_ending.as_splits(files)
    source_class: Any = by_ending.source_class(splits)
    if source_class in (TextLineDataSource, CsvDataSource):
        raise TextmixError(
            "its files hold text. Use add_text_task, or save the ids as .npy, Parquet or JSON."
        )
    if source_class is TokenArrayDataSource:
        return _token_array_source(splits, vocabulary, options), None

    stated = options.of(source_class, 1)
    first = None if issubclass(source_class, TokenSource) else by_ending.first_file(splits)
    return source_class(splits, **stated), source_class(first, **stated) if first else None


def _may_mask_loss(table: DataSource | None) -> bool:
    """Says whether a table has labels or loss masks, or cannot tell."""
    listing = table and table._listing(table.splits[0])
    if not listing or not listing.spec:
        return True
    return any(name in listing.spec for name in token_columns.LOSS_FIELDS)


def add_token_task(
    name: str, files: Files, vocabulary: Vocabulary | Any, *, dtype: Any = None, **options: Any
) -> Task:
    """Registers and returns a task of stored token ids. It adds no token to them.

    It looks at the first file now, to tell its layout.

    Args:
      name: The task's.
      files: As for `add_text_task`. A `.bin` file with an `.idx` file beside it is Megatron's.
        `.ds` files, or a folder of them, are datatrove's. Other `.bin` and `.npy` files are cut
        after each EOS, and a matrix into its rows. JSON and Parquet files hold `input_ids`, and
        any of the fields that `pretokenized` reads.
      vocabulary: The one that wrote the ids. As for `add_text_task`.
      dtype: The type of a raw file's ids, such as "uint16".
      **options: As for `add_text_task`. `length`, `bos_id` or `eos_id` cuts a flat file otherwise.
    """
    with _naming(name):
        arguments = _Options(options if dtype is None else options | {"dtype": dtype})
        vocabulary = _vocabulary(vocabulary, arguments)
        source, table = _token_source(files, vocabulary, arguments)

        features = {"targets": Feature(vocabulary, add_eos=False, add_bos=False)}
        if source._gives_ids:
            return _register(name, source, features, [], arguments)
        # Only a task without a loss mask has its long examples split by default, and not cut.
        if options.get("preprocessors") or _may_mask_loss(table):
            features |= _LOSS_MASK
        return _register(name, source, features, [token_columns.pretokenized], arguments)
