"""The tasks behind the fixtures of format 3, written with the names that the manual shows.

The code of the steps here is in the fixtures' fingerprints, so a case is never changed. Each
function that makes a task or a mixture takes a `data.Store`.
"""

from functools import partial

import textmix
from tests.released import cases
from tests.released.cases import BYTES, CHAT, EOS, MARK, ONE, TARGETS, TOKENS, TRIM
from tests.released.data import long_texts, texts
from tests.released.format3 import data
from textmix import preprocessors as steps
from textmix import seqio

IDS = {"targets": textmix.Feature(textmix.PassThroughVocabulary(6000, eos_id=data.EOS))}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"
PREFERENCE = {
    "chosen": textmix.Feature(BYTES),
    "chosen_loss_mask": textmix.ContinuousFeature(aligned_with="chosen"),
    "rejected": textmix.Feature(BYTES),
    "rejected_loss_mask": textmix.ContinuousFeature(aligned_with="rejected"),
}


def task(name, source, features=ONE, before=TOKENS, after=(EOS,), mark=MARK, **options):
    return textmix.Task(name, source, features, [*before, mark, *after], **options)


def over(kind, name, *arguments, pattern="part-*", **options):
    """Returns what makes a source of a kind over the files of a name in `data.WRITERS`."""
    return lambda store: kind(store.files(name, pattern), *arguments, **options)


def of_text(source, name="text", **options):
    return lambda store: task(name, source(store), **options)


def of_ids(source, name="ids", after=(), **options):
    return lambda store: task(name, source(store), IDS, [], after, **options)


def held_out(source, **options):
    return lambda store: source(store).with_holdout(validation=0.2, test=0.1, **options)


lines = partial(over, textmix.TextLineDataSource)
objects = partial(over, textmix.JsonlDataSource, on_error="skip")
megatron = partial(over, textmix.MegatronDataSource, pattern="part-*.bin")
raw = partial(over, textmix.TokenArrayDataSource, dtype="uint16")
parquet = partial(over, textmix.ParquetDataSource)
pages = partial(over, textmix.TextFileDataSource)


def medium(kind):
    return lambda store: cases.SOURCES[kind](cases.DATA / "medium")


def aligned(name):
    def source(store):
        pattern = store.files(name)["train"]
        return textmix.ParallelTextDataSource({"train": {"text": pattern, "other": pattern}})

    return source


def long_rows_in_memory(store):
    rows = [{"text": row} for row in long_texts(0, 3000, 7000)]
    return textmix.InMemoryDataSource({"train": rows})


def long_rows_of_huggingface(store):
    import datasets

    rows = datasets.Dataset.from_dict({"text": long_texts(0, 3000, 7000)})
    return textmix.HuggingFaceDataSource({"train": rows})


def tfds_slice(store):
    folder = str(cases.DATA / "medium/tfds_tfrecord")
    splits = {"train": "train[10%:80%]"}
    return textmix.TfdsDataSource("released_rows:1.0.0", folder, splits, read_only=True)


def three_lines(store):
    return textmix.InMemoryDataSource({"train": [{"text": row} for row in texts(3)]})


def dialogues(store):
    records = []
    for row in texts(60):
        turns = [{"role": "user", "content": row[:9]}, {"role": "assistant", "content": row[:7]}]
        answers = {"completion": row[:6], "chosen": row[:5], "rejected": f"no {row[:4]}"}
        records.append({"messages": turns, "prompt": f"{row[:8]}?", **answers})
    return textmix.InMemoryDataSource({"train": records})


def words(example):
    return [{"text": word} for word in example["text"].split()[:3]]


def shorten(example, rng):
    return {"targets": example["targets"][: 2 + int(rng.bit_generator.random_raw()) % 9]}


def has_no_dune(example):
    return "dune" not in example["text"]


def holding(name, value):
    """Returns a step that changes nothing, and has a value of textmix in its fingerprint."""

    def step(dataset):
        return dataset if value is not None else None

    step.__name__ = step.__qualname__ = f"holds_{name}"
    return step


def named_by_users():
    """What a user's step may refer to, by name."""
    functions = {
        textmix: "ByteVocabulary DecoderFeatureConverter Feature HuggingFaceVocabulary Packing "
        "SentencePieceVocabulary ShardInfo Task TaskRegistry TextmixError Vocabulary get_dataset "
        "get_mixture_or_task make_autoregressive_inputs map_over_dataset map_seed_manager "
        "set_preprocessor_seed trim_and_pack_dataset trim_and_pad_dataset trim_dataset "
        "fewshot_preprocessor",
        textmix.utils: "add_kwargs_to_transform dict_to_tfexample flatten_dict list_files "
        "stateless_shuffle tfexample_to_dict unflatten_dict",
        steps: "append_eos append_eos_after_trim apply_feature_converter chat completion "
        "fill_in_the_middle filter_by_length filter_python map_python masked_lm preference "
        "prefix_lm preprocess_tensorflow_examples print_dataset rekey span_corruption template "
        "tokenize tokenize_and_append_eos truncate_inputs_left",
    }
    values = {
        name: getattr(module, name) for module, names in functions.items() for name in names.split()
    }
    converters = ["CausalLM", "Decoder", "EncDec", "LM", "PassThrough", "Preference", "PrefixLM"]
    for name in converters:
        values[f"a_{name}FeatureConverter"] = getattr(textmix, f"{name}FeatureConverter")()
    for name, make in cases.VOCABULARIES.items():
        if name != "huggingface":  # It needs an extra, and has a cache of its own.
            values[f"a_{name}_vocabulary"] = make()
    return values | {
        "the_package": textmix,
        "the_steps": steps,
        "a_Feature": textmix.Feature(BYTES, add_bos=False),
        "a_ContinuousFeature": textmix.ContinuousFeature(aligned_with="targets"),
        "a_Packing": textmix.Packing("concat", max_segments=3),
        "a_ShardInfo": textmix.ShardInfo(1, 2),
    }


def holds_values(store):
    before = [*TOKENS, *(holding(name, value) for name, value in named_by_users().items())]
    return task("holds_values", cases.SOURCES["text"](cases.DATA / "small"), ONE, before)


def registered(make):
    """Adapts a task of the earlier formats, which enters the registry."""

    def made(store):
        with textmix.testing.temporary_registry():
            return make()

    return made


def of_dialogues(features, step):
    return of_text(dialogues, features=features, before=[step], after=[TRIM])


def with_steps(before, after=(EOS,), **options):
    return of_text(objects("jsonl_small"), before=before, after=after, **options)


PADDING = partial(textmix.trim_and_pad_dataset, feature_lengths={"targets": 12})
PACKING = partial(textmix.trim_and_pack_dataset, feature_lengths={"targets": 40})
CONVERTING = partial(
    steps.apply_feature_converter, feature_converter=textmix.PassThroughFeatureConverter()
)
ONLY_TOKENS = textmix.CacheDatasetPlaceholder(keep=[])
# The steps and options that the earlier formats lack. Each is both cached and read on the fly.
STEPS = {
    "map_python": with_steps([steps.map_python(words), *TOKENS], [steps.map_python(shorten), EOS]),
    "filter_python": with_steps([steps.filter_python(has_no_dune), *TOKENS]),
    "seqio_tokenize": with_steps([TARGETS, seqio.preprocessors.tokenize]),
    "seqio_tokenize_eos": with_steps([TARGETS, seqio.preprocessors.tokenize_and_append_eos], []),
    "pad": with_steps([*TOKENS, PADDING], []),
    "pack": with_steps([*TOKENS, PACKING], []),
    "converter": with_steps(TOKENS, [EOS, CONVERTING]),
    "keep": with_steps(TOKENS, mark=textmix.CacheDatasetPlaceholder(keep=["id"])),
    "labelled": with_steps(TOKENS, version="2", id_field="text"),
    "no_eos": of_text(
        medium("text"),
        features={"targets": textmix.Feature(BYTES, add_eos=False)},
        after=[],
    ),
    "chat_template": of_dialogues(CHAT, partial(steps.chat, template=TEMPLATE)),
    "completion": of_dialogues(CHAT, steps.completion),
    "preference": of_dialogues(PREFERENCE, steps.preference),
}
# The sources that the earlier formats lack, likewise.
SOURCES = {
    "pages": of_text(pages("pages")),
    "tar": of_text(pages("tar")),
    "megatron": of_ids(megatron("megatron_small")),
    "megatron_eos": of_ids(megatron("megatron_small"), after=[TRIM]),
    "raw_eos": of_ids(raw("raw_small", eos_id=data.EOS)),
    "raw_length": of_ids(raw("raw_small", length=24)),
    "npy_eos": of_ids(over(textmix.TokenArrayDataSource, "arrays", pattern="v*", eos_id=data.EOS)),
    "npy_matrix": of_ids(over(textmix.TokenArrayDataSource, "arrays", pattern="m*")),
    "holdout": of_text(held_out(medium("text"))),
    "holdout_key": of_text(held_out(objects("jsonl_small"), key="id")),
    "holdout_megatron": of_ids(held_out(megatron("megatron_small"))),
    "holdout_function": of_text(held_out(medium("function"))),
    "tfds_slice": of_text(tfds_slice),
}


def growing(version):
    return of_text(lines(f"growing_{version}"), "growing")


# What each archive in the fixtures' `caches` is a cache of.
CACHES = {
    **{name: registered(make) for name, make in cases.CACHES.items()},
    **{f"step_{name}": make for name, make in STEPS.items()},
    **{f"source_{name}": make for name, make in SOURCES.items()},
    "holds_values": holds_values,
    "4500_rows": of_text(lines("text_4500_lines"), "rows", mark=ONLY_TOKENS),
    "210mb": of_text(lines("text_110mb"), "huge", mark=ONLY_TOKENS),
    # Each holds the versions before it too.
    **{f"growing_{version}": growing(version) for version in (1, 2, 3)},
    **{
        name: of_text(lines(name), "growing", mark=ONLY_TOKENS)
        for name in ("long_growing_1", "long_growing_2")
    },
}


def cached(name, make=None):
    """Returns what makes the task of a stored cache, or another task that reads that cache."""

    def made(store):
        store.use_cache(name)
        return (make or CACHES[name])(store)

    return made
