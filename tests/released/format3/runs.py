"""The pinned runs of format 3. Add to them, but change none."""

import dataclasses
from functools import partial
from operator import methodcaller

import textmix
from tests.released import cases
from tests.released import data as earlier
from tests.released.cases import EOS, TOKENS
from tests.released.format3 import data, tasks
from tests.released.format3.playing import Restart, Run, arguments, lengths_of, made
from tests.released.format3.tasks import cached, lines, medium, objects, of_ids, of_text, over
from textmix import preprocessors as steps
from textmix import seqio

CACHED = {"use_cached": True}
IN_ORDER = {"shuffle": False}


def rates(**shares):
    return methodcaller("set_rates", shares)


def seek(step):
    return methodcaller("seek", step)


def packing(*options, converter=textmix.LMFeatureConverter, **keywords):
    return {"feature_converter": converter(pack=textmix.Packing(*options, **keywords))}


def of_earlier_format(run, version=2):
    """Adapts a run of `cases`. If it reads caches, they are of that format."""

    def provider(store):
        textmix.add_global_cache_dirs([str(earlier.FOLDERS[version] / "caches")])
        is_large = run.options.get("batch_size", 0) > 100
        return run.provider(store.folder("format_1_and_2") if is_large else None)

    converter = textmix.DecoderFeatureConverter(pack=textmix.Packing(window=16))
    options = {"feature_converter": converter, "lanes": 2, **run.options}
    return Run(provider, options, [run.step], [run.count], run.hosts)


def migrated(version, name):
    run = of_earlier_format(cases.RUNS_OF_FORMAT_2[name], version)
    return dataclasses.replace(run, origin=earlier.FOLDERS[version] / "states" / name, history=[3])


def mixture(shares, name="mix", **options):
    """`shares` lists what makes each member, with its rate."""

    def make(store):
        return textmix.Mixture(name, [(member(store), rate) for member, rate in shares], **options)

    return make


WEB = of_text(medium("text"), "web")
CODE = of_text(objects("jsonl_small"), "code")
BOOKS = of_text(lines("text_1mb"), "books")
TINY = of_text(tasks.three_lines, "tiny")
IDS = of_ids(tasks.megatron("megatron_small"))
ROWS = cached("4500_rows")
THREE = [(WEB, 3), (CODE, 2), (BOOKS, 0.5)]


def rare(member, common=TINY):
    """Gives a task a share that makes its pools and windows the smallest."""
    return mixture([(member, 1), (common, 500)])


def large(provider, lanes, rows=320, history=(7,), future=(5,), hosts=1, only_host=None, **options):
    """Each row is the start of one document, so that few batches cross pools and epochs."""
    converter = textmix.LMFeatureConverter(pack=False)
    options = {"feature_converter": converter, "batch_size": rows, "lanes": lanes, **options}
    return Run(provider, options, history, future, hosts, only_host)


def one_of_512(provider, **options):
    return large(provider, 512, 512 * 64, [3], [6], 512, 317, **options)


def dealt(name, provider, lanes=(1, 2, 16), **options):
    """Returns shuffled endless runs on some numbers of lanes, and the other orders on few."""
    runs = {f"{name}_{count}_lanes": large(provider, count, **options) for count in lanes}
    return runs | {
        f"{name}_in_order": large(provider, 2, **options, **IN_ORDER),
        f"{name}_finite": large(provider, 4, num_epochs=1, **options),
        f"{name}_finite_in_order": large(provider, 4, num_epochs=2, **options, **IN_ORDER),
    }


def on_lanes(name, provider, *lanes, **options):
    return {f"{name}_{count}_lanes": large(provider, count, **options) for count in lanes}


def text(name, **options):
    return of_text(lines(name), **options)


def as_written(record):
    return {"targets": record["text"]}


NEIGHBOURS = {"before": [*TOKENS, cases.skip_some]}  # A step that sees the order within a file.
PYTHON = {"before": [steps.map_python(as_written), steps.tokenize]}  # All fields are parsed.
SMALL_DATA = {
    **{f"source_{name}": Run(make, {"lanes": 2}) for name, make in tasks.SOURCES.items()},
    **{f"step_{name}": Run(make, {"lanes": 2}) for name, make in tasks.STEPS.items()},
    "step_preference": Run(
        tasks.STEPS["preference"], {"feature_converter": textmix.PreferenceFeatureConverter()}
    ),
    "source_holdout_validation": Run(tasks.SOURCES["holdout"], {"split": "validation"}),
    "source_300_pages": Run(of_text(tasks.pages("pages_300")), {"lanes": 4}),
    "defaults": Run(WEB, future=[90]),
    "defaults_on_hosts": Run(WEB, hosts=4),
    "defaults_of_token_files_on_hosts": Run(IDS, hosts=4),
    "order_token_files_in_order": Run(IDS, {"lanes": 4, "num_epochs": 2, **IN_ORDER}, future=[200]),
    "order_64_lanes": Run(WEB, {"lanes": 64, "batch_size": 64}, future=[20]),
    "order_three_lanes": Run(WEB, {"lanes": 3, "batch_size": 12}, hosts=2),
    "order_more_lanes_than_examples": Run(TINY, {"lanes": 8}),
    "order_more_lanes_than_examples_finite": Run(TINY, {"lanes": 8, "num_epochs": 90}, [1]),
    "order_tiny_in_order": Run(TINY, {"lanes": 2, **IN_ORDER}),
    "order_small_buffer": Run(of_text(medium("function"), shuffle_buffer_size=10), {"lanes": 2}),
    "order_function_one_lane": Run(of_text(medium("function")), {"num_epochs": 2}),
    "order_workers": Run(tasks.STEPS["map_python"], {"workers": 1}),
    "converter_causal": Run(WEB, packing(converter=textmix.CausalLMFeatureConverter)),
    "converter_task_ids": Run(mixture(THREE), {"task_ids": True}),
    "packing_aligned": Run(WEB, packing(align=4)),
    **dealt("deal_1mb", text("text_1mb")),
    **on_lanes("deal_tiny_files", text("text_tiny_files"), 1, 2, 64),
    **on_lanes("deal_300_gz", text("gz_300_small"), 1, 8),
    **on_lanes("deal_neighbours", text("text_1mb", **NEIGHBOURS), 1, 2, rows=64),
    **on_lanes("deal_rare_5mb", rare(text("text_5mb")), 1, 2, 16, history=[rates(text=1), 7]),
}
LARGE_DATA = {
    **dealt("text_20mb", text("text_20mb")),
    **dealt("text_80mb", text("text_80mb"), lanes=(1, 2, 64)),
    "text_80mb_on_hosts": large(text("text_80mb"), None, hosts=4),
    "text_80mb_of_512": one_of_512(text("text_80mb")),
    "text_27gb_of_512": one_of_512(text("text_27gb")),
    **on_lanes("text_short_lines", text("text_short_lines"), 1, 8),
    **on_lanes("text_huge_lines", text("text_huge_lines"), 1, 16, rows=16, history=[2], future=[3]),
    **on_lanes("text_large_buffer", text("text_80mb", shuffle_buffer_size=2500), 1, 4),
    **on_lanes("text_small_buffer", text("text_80mb", shuffle_buffer_size=10), 16),
    **on_lanes("text_rare", rare(text("text_80mb")), 2, history=[rates(text=1), 7]),
    **on_lanes("text_neighbours", text("text_80mb", **NEIGHBOURS), 2, rows=64),
    **on_lanes("text_holdout", of_text(tasks.held_out(lines("text_80mb"))), 2),
    **on_lanes("gz_spooled_small", text("gz_four_of_2mb"), 1, 2, 16),
    **on_lanes("gz_spooled_one", text("gz_one_of_24mb"), 1, 2),
    "gz_spooled_one_of_80": large(text("gz_one_of_24mb"), 80, 80 * 8, [3], [6], 80, 51),
    **dealt("gz_spooled_three", text("gz_three_of_8mb"), lanes=(2, 8)),
    **on_lanes("gz_whole", text("gz_22_of_8mb"), 1, 2, 32, history=[2], future=[3]),
    "gz_whole_of_512": large(text("gz_22_of_8mb"), 512, 512 * 4, [3], [6], 512, 317),
    **on_lanes("jsonl_20mb", of_text(objects("jsonl_20mb")), 1, 4),
    **on_lanes("jsonl_80mb", of_text(objects("jsonl_80mb")), 1, 4),
    **on_lanes("jsonl_80mb_python", of_text(objects("jsonl_80mb"), **PYTHON), 4),
    **on_lanes("jsonl_80mb_excluded", of_text(objects("jsonl_80mb"), exclude=["doc-7"]), 4),
    **on_lanes("jsonl_gz", of_text(objects("jsonl_gz")), 2, 64),
    **on_lanes("csv_20mb", of_text(over(textmix.CsvDataSource, "csv_20mb")), 2),
    **on_lanes("csv_70_files", of_text(over(textmix.CsvDataSource, "csv_70_files")), 2),
    **on_lanes("parallel_20mb", of_text(tasks.aligned("text_20mb")), 2),
    **on_lanes("parallel_70_files", of_text(tasks.aligned("text_70_files")), 2),
    **on_lanes("parquet_12mb", of_text(tasks.parquet("parquet_12mb")), 1, 4),
    **dealt("parquet_100mb", of_text(tasks.parquet("parquet_100mb")), lanes=(1, 2, 64)),
    **on_lanes("parquet_100mb_python", of_text(tasks.parquet("parquet_100mb"), **PYTHON), 2),
    **on_lanes("parquet_600mb", of_text(tasks.parquet("parquet_600mb")), 1, 4),
    "parquet_600mb_of_512": one_of_512(of_text(tasks.parquet("parquet_600mb"))),
    **on_lanes("parquet_small_groups", of_text(tasks.parquet("parquet_small_groups")), 1, 16),
    **{
        name: large(of_text(over(textmix.ProtoDataSource, name, cases.as_text)), 2)
        for name in ("tfrecord_100mb", "tfrecord_1200mb")
    },
    "array_record_300": large(
        of_text(over(textmix.TFExampleDataSource, "array_record_300", cases.DESCRIPTION)), 4
    ),
    **on_lanes("tgz", of_text(tasks.pages("tgz_large")), 1, 16),
    **on_lanes("memory", of_text(tasks.long_rows_in_memory), 2),
    **on_lanes("huggingface", of_text(tasks.long_rows_of_huggingface), 2),
    **on_lanes("megatron_20mb", of_ids(tasks.megatron("megatron_20mb")), 1, 4),
    **dealt("megatron_80mb", of_ids(tasks.megatron("megatron_80mb"))),
    "megatron_80mb_concat": Run(of_ids(tasks.megatron("megatron_80mb")), packing("concat")),
    "megatron_27gb_of_512": one_of_512(of_ids(tasks.megatron("megatron_27gb"))),
    **on_lanes("raw_eos_20mb", of_ids(tasks.raw("raw_20mb", eos_id=data.EOS)), 4),
    **dealt("raw_eos_80mb", of_ids(tasks.raw("raw_80mb", eos_id=data.EOS)), lanes=(1, 16)),
    "raw_eos_27gb_of_512": one_of_512(of_ids(tasks.raw("raw_27gb", eos_id=data.EOS))),
    **dealt("raw_length_80mb", of_ids(tasks.raw("raw_80mb", length=9000)), lanes=(1, 16)),
    "raw_length_27gb_of_512": one_of_512(of_ids(tasks.raw("raw_27gb", length=4096))),
    **dealt("cache_210mb", cached("210mb"), **CACHED),
    "cache_210mb_of_512": large(cached("210mb"), 512, 1024, [3], [9], 512, 317, **CACHED),
}

SHARDED = cached("sharded")
RARE_ROWS = rare(ROWS, SHARDED)
CROPPED_ROWS = of_text(
    lines("text_4500_lines"), "rows", mark=tasks.ONLY_TOKENS, after=[cases.crop, EOS]
)
CACHES = {
    "cache_defaults_on_hosts": Run(SHARDED, CACHED, hosts=4),
    "cache_tiny": Run(cached("source_text"), {**CACHED, "lanes": 2}),
    "cache_tiny_on_32_lanes": Run(cached("source_text"), {**CACHED, "lanes": 32, "batch_size": 32}),
    "cache_concat": Run(ROWS, CACHED | packing("concat")),
    "cache_of_token_files": Run(cached("source_megatron_eos"), CACHED),
    "cache_of_chats": Run(cached("step_chat_template"), CACHED),
    "cache_python_step": Run(cached("step_map_python"), {**CACHED, "lanes": 2}),
    "cache_spans": Run(cached("step_span_corruption"), CACHED),
    "cache_seeded_step": large(rare(cached("4500_rows", CROPPED_ROWS), SHARDED), 2, **CACHED),
    "cache_of_format_1": of_earlier_format(cases.RUNS["cached"], 1),
    **dealt("cache_by_row", ROWS, rows=480, **CACHED),
    **dealt("cache_by_window", RARE_ROWS, rows=480, history=[rates(rows=1), 7], **CACHED),
}


def staged(point, **options):
    def make(store):
        web, code, books = (member(store) for member, _ in THREE)
        stages = {point: {code: 1, books: 4}, 3 * point: {web: 1, code: 1}}
        return textmix.Mixture("mix", {web: 3, code: 2}, stages=stages, **options)

    return make


def nested(**options):
    return mixture([(WEB, 1), (mixture([(CODE, 1), (BOOKS, 2)], "inner", **options), 2)], "outer")


def staged_within(store):
    inner = staged(150)(store)
    return textmix.Mixture("outer", {inner: 2, TINY(store): 0.1})


def counted(rate, **options):
    return lambda store: textmix.Mixture("counted", [WEB(store), CODE(store)], rate, **options)


def without(*ids):
    """Returns what makes the task `code` with some documents excluded."""
    return of_text(objects("jsonl_small"), "code", exclude=[f"doc-{number}" for number in ids])


def without_lines(numbers):
    ids = [f"part-00000.txt:{number}" for number in numbers]
    task = of_text(lines("text_4500_lines"), "rows", mark=tasks.ONLY_TOKENS, exclude=ids)
    return cached("4500_rows", task)


def steered(provider, history, lanes=2, hosts=1, **options):
    """After its future, the run goes back and makes its history again."""
    return Run(provider, {"lanes": lanes, **options}, history, [40, seek(0), 30], hosts)


BY_TOKENS = mixture(THREE, rate_unit="tokens")
RESHAPE = methodcaller("set_shape", batch_size=8, sequence_length={"targets": 40})
SKIP = methodcaller("skip", 3)
ALL_CHANGES = [3, rates(web=1, books=1), 3, SKIP, 2, RESHAPE, 4, rates(code=5, web=1), 2]
EVEN, THIRDS = range(0, 750, 2), range(0, 750, 3)
MIXTURES = {
    "stages_before": steered(staged(400), [5]),
    "stages_between": steered(staged(150), [14], lanes=4, hosts=2),
    "stages_by_tokens": steered(staged(3000, rate_unit="tokens"), [9], **packing("concat")),
    "stages_steered": steered(staged(400), [2, rates(books=1, web=1), 3]),
    "stages_within": steered(staged_within, [12]),
    "cap": Run(mixture(THREE[:2], max_epochs=2), {"lanes": 4}, [30], [200], hosts=2),
    "cap_of_one_task": steered(mixture([(WEB, 1), (TINY, 1)], max_epochs={"tiny": 40}), [3]),
    "cap_spent": steered(mixture([(WEB, 1), (TINY, 1)], max_epochs={"tiny": 2}), [5]),
    "cap_within": steered(nested(max_epochs=1), [60]),
    "cap_raised": steered(
        mixture([(WEB, 1), (TINY, 1)], max_epochs={"tiny": 2}),
        [5, Restart(mixture([(WEB, 1), (TINY, 1)], max_epochs={"tiny": 90})), 2],
    ),
    "cap_on_caches": Run(
        mixture([(SHARDED, 5), (ROWS, 1)], max_epochs={"sharded": 1}), CACHED, [20], [90]
    ),
    "nested_defaults": steered(nested(), [5]),
    "nested_by_tokens": steered(nested(rate_unit="tokens"), [5]),
    "nested_steered": steered(nested(rate_unit="tokens"), [5, rates(web=1, code=3), 4]),
    "rates_from_tokens": Run(counted(textmix.mixing_rate_num_tokens, rate_unit="tokens")),
    "rates_from_characters": Run(counted(textmix.mixing_rate_num_characters)),
    "rates_of_token_files": Run(
        mixture([(IDS, 1), (of_ids(tasks.raw("raw_small", length=24), "raw"), 3)]), hosts=2
    ),
    "change_of_rates": steered(mixture(THREE), [4, rates(web=1, books=2), 5]),
    "change_just_made": steered(mixture(THREE), [4, rates(web=1, books=2)]),
    "change_of_shape": steered(BY_TOKENS, [4, RESHAPE, 5]),
    "change_by_skip": steered(BY_TOKENS, [4, SKIP, 5]),
    "change_of_all_kinds": steered(BY_TOKENS, ALL_CHANGES, lanes=4, hosts=2),
    "change_of_all_kinds_concat": steered(BY_TOKENS, ALL_CHANGES, lanes=1, **packing("concat")),
    "change_still_ahead": steered(mixture(THREE), [4, rates(web=1, books=2), 5, seek(2)]),
    "change_of_tasks": Run(
        mixture(THREE[:2]),
        {"lanes": 2},
        [4, Restart(mixture(THREE[1:], "other")), 5],
        [20, Restart(mixture(THREE)), 20],
    ),
    "excluded_from_the_start": steered(without(*EVEN), [5]),
    "excluded_later": steered(CODE, [4, Restart(without(*EVEN)), 3, Restart(without(*THIRDS)), 2]),
    "excluded_in_a_cache": steered(
        ROWS, [4, Restart(without_lines(range(1, 4500, 50))), 3], lanes=1, **CACHED
    ),
    "excluded_before_spans": Run(
        of_text(
            objects("jsonl_small"),
            features=cases.TWO,
            after=[steps.span_corruption, cases.TRIM],
            exclude=[f"doc-{number}" for number in THIRDS],
        )
    ),
}

FIRST, SECOND, THIRD = (cached(f"growing_{version}") for version in (1, 2, 3))


def versions(history, lanes=1, hosts=1, **options):
    """An epoch of the first version takes about 15 steps."""
    return Run(FIRST, {"lanes": lanes, **CACHED, **options}, history, [60, seek(0), 25], hosts)


def capped(version):
    return mixture([(version, 3), (SHARDED, 1)], max_epochs=1)


def long_versions(before, after, lanes):
    """These versions are long enough for a bookmark to lie between their two epochs."""
    history = [before, Restart(cached("long_growing_2")), after]
    return large(cached("long_growing_1"), lanes, 200, history, [30], **CACHED)


VERSIONS = {
    "version_long_being_taken": long_versions(2, 8, lanes=1),
    "version_long_being_taken_on_lanes": long_versions(1, 13, lanes=2),
    "version_long_being_taken_in_a_later_epoch": long_versions(15, 6, lanes=1),
    "version_left_behind": Run(FIRST, CACHED, restored_as=THIRD),
    "version_newest": Run(THIRD, CACHED),
    "version_just_taken": versions([5, Restart(SECOND)]),
    "version_being_taken": versions([5, Restart(SECOND), 4]),
    "version_being_taken_on_hosts": versions([5, Restart(SECOND), 4], lanes=4, hosts=2),
    "version_being_taken_in_order": versions([5, Restart(SECOND), 4], lanes=2, **IN_ORDER),
    "version_being_taken_in_a_later_epoch": versions([22, Restart(SECOND), 2], lanes=2),
    "version_taken": versions([5, Restart(SECOND), 40], lanes=2),
    "version_with_edits_being_taken": versions([5, Restart(THIRD), 3], lanes=2),
    "version_twice_being_taken": versions([4, Restart(SECOND), 3, Restart(THIRD), 3], lanes=2),
    "version_being_taken_under_a_cap": Run(
        capped(FIRST), {"lanes": 2, **CACHED}, [5, Restart(capped(SECOND)), 4], [200]
    ),
}

OF_BOTH_FORMATS = [
    "source_text",
    "source_parquet",
    "source_function",
    "order_hosts_finite",
    "order_tiny",
    "step_own_seeded",
    "packing_default",
    "packing_concat",
    "mixture_examples",
    "mixture_token_stages",
    "mixture_nested_tokens",
    "cached",
    "cached_mixture",
    "large_text",
    "large_parquet",
    "large_many_gz",
    "large_huge_text",
    "large_huge_few_gz",
]
RUNS = {
    **{name: of_earlier_format(run) for name, run in cases.RUNS_OF_FORMAT_2.items()},
    **SMALL_DATA,
    **{f"large_{name}": run for name, run in LARGE_DATA.items()},
    **CACHES,
    **MIXTURES,
    **VERSIONS,
    **{f"from_{n}_{name}": migrated(n, name) for n in (1, 2) for name in OF_BOTH_FORMATS},
    "from_2_mixture_steered": migrated(2, "mixture_steered"),
}


@dataclasses.dataclass
class Dataset:
    """A `tf.data.Dataset`, whose iterator may be checkpointed after `step` elements."""

    make: object  # Takes the provider.
    provider: object
    step: int = 5
    count: int = 45
    is_checkpointed: bool = True

    def iterator(self, store):
        return iter(self.make(made(self.provider, store)))


def batches(**options):
    options = {"shuffle": True, "num_epochs": None, **options}
    return lambda provider: textmix.get_dataset(provider, **arguments(provider, options))


def starts(**options):
    converter = textmix.LMFeatureConverter(pack=False)
    return batches(feature_converter=converter, batch_size=200, **options)


def own_examples(provider):
    lengths = lengths_of(provider)
    return provider.get_dataset(lengths, "train", shuffle=True, seed=3, num_epochs=2)


def seqio_batches(provider):
    converter = seqio.LMFeatureConverter(pack=True)
    options = {"shuffle": True, "seed": 3, "batch_size": 8, "shard_info": seqio.ShardInfo(1, 2)}
    return seqio.get_dataset(provider, lengths_of(provider), converter, **options)


def raw_records(provider):
    return provider.source.get_dataset("train", True, 3, textmix.ShardInfo(1, 3))


SHARD = {"shard_info": textmix.ShardInfo(1, 3)}
FINITE_SHARD = {"num_epochs": 2, **SHARD}
plain = partial(Dataset, is_checkpointed=False)
DATASETS = {
    "dataset": Dataset(batches(), WEB),
    "dataset_in_order": plain(batches(shuffle=False, num_epochs=1), WEB),
    "dataset_shard": plain(batches(**SHARD), WEB),
    "dataset_finite_shard": Dataset(batches(**FINITE_SHARD), WEB),
    "dataset_finite_shard_in_order": plain(batches(shuffle=False, **FINITE_SHARD), BOOKS),
    "dataset_empty_shard": plain(batches(shard_info=textmix.ShardInfo(6, 8)), TINY),
    "dataset_examples": Dataset(batches(feature_converter=None, batch_size=None), CODE, 90, 300),
    "dataset_function_shard": Dataset(batches(**SHARD), of_text(medium("function"))),
    "dataset_token_files": Dataset(batches(**SHARD), IDS),
    "dataset_raw_token_files": Dataset(batches(), tasks.SOURCES["raw_length"]),
    "dataset_stages": Dataset(batches(**SHARD), staged(600), 12),
    "dataset_nested_by_tokens": Dataset(batches(), nested(rate_unit="tokens")),
    "dataset_cap": plain(batches(), mixture(THREE[:2], max_epochs=1), count=200),
    "dataset_excluded": plain(batches(), without(*EVEN)),
    "dataset_cache": Dataset(batches(**CACHED, **SHARD), mixture([(SHARDED, 1), (ROWS, 1)])),
    "dataset_of_a_task": Dataset(own_examples, WEB, 90, 700),
    "dataset_of_a_mixture": Dataset(own_examples, mixture(THREE[:2]), 90, 700),
    "dataset_of_a_source": plain(raw_records, BOOKS, count=300),
    "dataset_of_seqio": Dataset(seqio_batches, mixture(THREE[:2])),
    "large_dataset_20mb_finite_shard": Dataset(starts(**FINITE_SHARD), text("text_20mb"), 3, 9),
    "large_dataset_20mb_shard": plain(starts(**SHARD), text("text_20mb"), 3, 5),
    "large_dataset_80mb_shard": Dataset(starts(**SHARD), text("text_80mb"), 3, 5),
    "large_dataset_megatron": Dataset(starts(), of_ids(tasks.megatron("megatron_80mb")), 3, 5),
    "large_dataset_cache": Dataset(starts(**CACHED, **SHARD), cached("210mb"), 3, 5),
}
