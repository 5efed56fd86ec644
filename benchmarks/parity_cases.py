"""The random examples and the calls that `benchmarks.parity` gives to each library.

Run as a script, it writes one library's results. It imports nothing else from this repository,
because SeqIO's environment does not have textmix.
"""

import argparse
import functools
import importlib
import itertools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

Cases = Iterator[tuple[str, Callable[[], Any]]]
BOS = 31
PAIR = {"inputs": 9, "targets": 7}
TRIPLE = {**PAIR, "suffixes": 4}


def _dataset(examples: list[dict[str, Any]], **specs: Any) -> tf.data.Dataset:
    """Features are vectors of int32, unless they have a spec."""
    specs = {key: specs.get(key, tf.TensorSpec([None], tf.int32)) for key in examples[0]}

    def generate() -> Iterator[dict[str, Any]]:
        for example in examples:
            yield {
                key: tf.ragged.constant(value, specs[key].dtype, specs[key].ragged_rank)
                if isinstance(specs[key], tf.RaggedTensorSpec)
                else value
                for key, value in example.items()
            }

    return tf.data.Dataset.from_generator(generate, output_signature=specs)


class Examples:
    """Random examples. No sequence is empty or holds a 0, where SeqIO's results are wrong."""

    def __init__(self, seed: int, count: int):
        self.random, self.count = random.Random(seed), count

    def tokens(self, most: int, least: int = 1) -> list[int]:
        return self.random.choices(range(1, 30), k=self.random.randint(least, most))

    def text(self) -> str:
        return "".join(self.random.choices("ab c.é日🤗", k=self.random.randint(0, 12)))

    def of(self, make: Callable[[], dict[str, Any]], **specs: Any) -> tf.data.Dataset:
        return _dataset([make() for _ in range(self.count)], **specs)

    def within(self, lengths: dict[str, int], extra: int = 0) -> tf.data.Dataset:
        return self.of(
            lambda: {k: self.tokens(n + extra, int(k != "suffixes")) for k, n in lengths.items()}
        )


def _in_groups(pack: Callable[..., Any], data: Any, row: int, in_order: Any) -> tf.data.Dataset:
    """SeqIO also ends a row after every `row` examples, so textmix gets them in such groups."""
    if in_order is True:
        return pack(data)
    held = list(data.as_numpy_iterator())
    groups = (_dataset(held[start : start + row]) for start in range(0, len(held), row))
    return tf.data.experimental.from_list([each for group in groups for each in pack(group)])


def _without_bos_in_padding(row: dict[str, Any]) -> dict[str, Any]:
    """SeqIO writes BOS at the first position of a packed row's padding."""
    tokens, padding = row["decoder_input_tokens"], row["decoder_segment_ids"] == 0
    return row | {"decoder_input_tokens": tf.where(padding & (tokens == BOS), 0, tokens)}


def _converter_cases(lib: Any, examples: Examples, in_order: Any) -> Cases:
    def convert(kind: str, options: dict[str, Any], data: Any, lengths: dict[str, int]) -> Any:
        packing = {"pack": in_order} if options.get("pack") else {}
        converter = getattr(lib, f"{kind}FeatureConverter")(**options | packing)
        if kind in ("PassThrough", "PrePackedLM", "PrePackedPrefixLM"):  # SeqIO gives no lengths.
            return [converter(data, lengths)]
        widths = dict(converter.get_model_feature_lengths(lengths))
        if not packing:
            return [converter(data, lengths), widths]
        rows = _in_groups(lambda d: converter(d, lengths), data, max(widths.values()), in_order)
        mended = in_order is True and options.get("bos_id")
        return [rows.map(_without_bos_in_padding) if mended else rows, widths]

    def case(kind: str, data: Any, lengths: dict[str, int], **options: Any) -> Any:
        shown = ", ".join(
            f"{key}={value}" for key, value in options.items() if "features" not in key
        )
        name = f"{kind}({shown}) of {'+'.join(sorted(data.element_spec))}"
        return name, functools.partial(convert, kind, options, data, lengths)

    def masked() -> dict[str, Any]:
        targets = examples.tokens(7)
        return {
            "inputs": [30 if token % 3 == 0 else token for token in targets],
            "targets": targets,
        }

    single = {"targets": 7}
    plain = [("EncDec", PAIR), ("LM", single), ("Decoder", single)]
    prefixed = [
        ("PrefixLM", PAIR),
        ("Decoder", PAIR),
        ("PrefixSuffixLM", TRIPLE),
        ("Decoder", TRIPLE),
    ]
    for pack, bos_id in itertools.product([False, True], [0, BOS]):
        options = {"pack": pack, "bos_id": bos_id}
        for kind, lengths in plain:
            yield case(kind, examples.within(lengths), lengths, **options)
        for (kind, lengths), only in itertools.product(prefixed, [True, False]):
            yield case(
                kind, examples.within(lengths), lengths, loss_on_targets_only=only, **options
            )
    for pack in (False, True):
        yield case(
            "Encoder", examples.of(masked), {"inputs": 7, "targets": 7}, mask_id=30, pack=pack
        )
        for kind, lengths in [*plain[:2], prefixed[0]]:
            data = examples.within(lengths, extra=4)
            yield case(kind, data, lengths, pack=pack, apply_length_check=False)
    passed = {"passthrough_features": {"extra": lib.FeatureConverter.FeatureSpec(tf.int32)}}
    for kind in ("EncDec", "PrefixLM"):
        lengths = {**PAIR, "extra": 3}
        yield case(kind, examples.within(lengths), lengths, pack=False, **passed)
    yield case("PassThrough", examples.within(PAIR), PAIR)
    for kind, lengths in [("LM", single), ("PrefixLM", PAIR)]:
        data = convert(kind, {"pack": True}, examples.within(lengths), lengths)[0]
        yield case(f"PrePacked{kind}", data, lengths)
    lengths = {k + end: n for k, n in PAIR.items() for end in ("", "_positions", "_segment_ids")}
    yield case(
        "PrePackedEncDec", _packed(lib, examples.within(PAIR), in_order), lengths, pack=False
    )


def _packed(lib: Any, data: tf.data.Dataset, in_order: Any) -> tf.data.Dataset:
    options = {} if in_order is True else {"packing": in_order}
    pack = functools.partial(lib.trim_and_pack_dataset, feature_lengths=PAIR, **options)
    return _in_groups(pack, data, max(PAIR.values()), in_order)


def _preprocessor_cases(lib: Any, examples: Examples, in_order: Any) -> Cases:
    steps, call = lib.preprocessors, functools.partial
    text, vocabulary = tf.TensorSpec([], tf.string), lib.ByteVocabulary()
    features = {
        "inputs": lib.Feature(vocabulary, add_eos=False),
        "targets": lib.Feature(vocabulary),
    }
    keys = [*features, "other"]
    texts = examples.of(lambda: {key: examples.text() for key in keys}, **dict.fromkeys(keys, text))
    for copy, with_eos in itertools.product([True, False], repeat=2):
        yield f"tokenize({copy}, {with_eos})", call(steps.tokenize, texts, features, copy, with_eos)
    yield "tokenize_and_append_eos", call(steps.tokenize_and_append_eos, texts, features)
    yield "rekey", call(steps.rekey, texts, key_map={"a": "other", "b": None, "c": "inputs"})
    patterns = {"inputs_format": "{other}: {inputs}", "targets_format": "<{targets}>"}
    yield (
        "preprocess_tensorflow_examples",
        call(steps.preprocess_tensorflow_examples, texts, **patterns),
    )
    long = examples.within(PAIR, extra=5)
    yield "append_eos", call(steps.append_eos, long, features)
    for lengths in (PAIR, {"inputs": 2}, None):
        yield (
            f"append_eos_after_trim({lengths})",
            call(steps.append_eos_after_trim, long, features, lengths),
        )
    yield "truncate_inputs_left", call(steps.truncate_inputs_left, long, PAIR)
    converter = lib.EncDecFeatureConverter(pack=False, apply_length_check=False)
    yield "apply_feature_converter", call(steps.apply_feature_converter, long, PAIR, converter)
    yield "trim_dataset", call(lib.trim_dataset, long, PAIR, features)
    yield "trim_and_pad_dataset", call(lib.trim_and_pad_dataset, long, {"targets": 7})
    yield "trim_and_pack_dataset", call(_packed, lib, long, in_order)

    def dense() -> list[list[int]]:
        return [examples.tokens(5, 5) for _ in examples.tokens(6)]

    def ragged() -> list[list[int]]:
        return [examples.tokens(6, 0) for _ in examples.tokens(6)]

    for name, make, spec in [
        ("dense rank 2", dense, tf.TensorSpec([None, 5], tf.int32)),
        ("ragged rank 2", ragged, tf.RaggedTensorSpec([None, None], tf.int32)),
        ("ragged rank 3", lambda: [ragged(), ragged()], tf.RaggedTensorSpec([None] * 3, tf.int32)),
    ]:
        data = examples.of(lambda make=make: {"targets": make()}, targets=spec)
        nested = {"targets": lib.Feature(vocabulary, rank=spec.shape.rank)}
        yield f"append_eos, {name}", call(steps.append_eos, data, nested)
        yield (
            f"append_eos_after_trim, {name}",
            call(steps.append_eos_after_trim, data, nested, {"targets": 4}),
        )
        yield f"trim_dataset, {name}", call(lib.trim_dataset, data, {"targets": 4}, nested)

    shots = texts.batch(3).map(lambda batch: {key: batch[key] for key in features})
    prompts = tf.data.Dataset.zip({"train": shots, "eval": texts})
    for prompt, reverse in itertools.product(["", "Answer."], [False, True]):
        arguments = (prompts, "Q: ", " A: ", "\n", prompt, reverse)
        yield (
            f"fewshot_preprocessor({prompt!r}, {reverse})",
            call(lib.experimental.fewshot_preprocessor, *arguments),
        )


def _provider_cases(lib: Any, examples: Examples, in_order: Any) -> Cases:
    keys, steps, call = list(PAIR), lib.preprocessors, functools.partial
    texts = {key: [examples.text() for _ in range(examples.count)] for key in keys}

    def dataset_fn(split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(texts).skip(0 if split == "train" else 5)

    source = lib.FunctionDataSource(dataset_fn, ["train", "test"])
    features = dict.fromkeys(keys, lib.Feature(lib.ByteVocabulary()))
    task = lib.TaskRegistry.add(
        "task", source, features, [steps.tokenize, steps.append_eos_after_trim]
    )
    yield "Task.get_dataset", call(task.get_dataset, PAIR, shuffle=False)
    for size in (None, 7):
        converter = lib.EncDecFeatureConverter(pack=False)
        yield (
            f"get_dataset(batch_size={size})",
            call(lib.get_dataset, "task", PAIR, converter, batch_size=size),
        )
    for buffer in (None, 20):
        cut = lib.helpers.TruncatedDatasetProvider(source, {"train": 9}, buffer)
        yield f"TruncatedDatasetProvider({buffer})", call(cut.get_dataset, "train", shuffle=False)
    for shots, fixed, split in itertools.product([0, 3], [False, True], source.splits):
        paired = lib.experimental.FewshotDataSource(source, shots, eval_on_fixed_exemplars=fixed)
        yield (
            f"FewshotDataSource({shots}, {fixed}), {split}",
            call(paired.get_dataset, split, shuffle=False),
        )


def _plain(value: Any) -> Any:
    """Returns a result as JSON data, with each tensor's type."""
    if isinstance(value, tf.data.Dataset | list):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tf.RaggedTensor):
        return f"ragged {value.dtype.name} {value.to_list()}"
    if isinstance(value, tf.Tensor):
        return f"{value.dtype.name} {np.asarray(value.numpy(), object).tolist()}"
    return value


def results(module: str, seed: int, count: int) -> dict[str, Any]:
    """Returns what a library gives in each case, or the error that it raises."""
    lib, found = importlib.import_module(module), {}
    in_order = True if module == "seqio" else importlib.import_module("textmix").Packing("in_order")
    for cases in (_converter_cases, _preprocessor_cases, _provider_cases):
        for name, run in cases(lib, Examples(seed, count), in_order):
            try:
                found[name] = _plain(run())
            except Exception as error:
                found[name] = f"{module} raised {type(error).__name__}: {error}"
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument, kind in [("module", str), ("seed", int), ("count", int), ("output", Path)]:
        parser.add_argument(argument, type=kind)
    given = parser.parse_args()
    given.output.write_text(json.dumps(results(given.module, given.seed, given.count)))
