"""A subset has the documents that its definition names, whichever way it is read."""

import collections
import functools
import itertools
import json
import operator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from tests.helpers import BYTES, feature, text_task, texts, token_task
from tests.loader.numbered import SPAN, global_rows, hosts, make, rows, saved, tokens
from textmix import Mixture, TextmixError, preprocessors
from textmix.cache.format import versions
from textmix.cli import main
from textmix.core import seeds
from textmix.formats.writers import MegatronWriter
from textmix.inspection.report import inspect

TOPICS = ["law", "art", "code", "één"]


def record(index):
    """Each token says which document it is from, and where in it."""
    return {
        "id": f"doc-{index}",
        "targets": [(index + 1) * SPAN + position for position in range(1 + index % 9)],
        "topic": TOPICS[index * 7 % 4],
        "meta": {"score": index * 13 % 20 / 20, "is_clean": index % 3 > 0},
        "weight": [0, 1, 2.5, 3, 0.5][index % 5],
    }


def write(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("".join(f"{json.dumps(each)}\n" for each in records))


def corpus(folder, records=None, ending="jsonl", keep=None, is_cached=True, **options):
    """Returns a task over the folder's files. With `records`, writes the first."""
    if records is not None:
        write(folder / f"0.{ending}", records)
    source = textmix.JsonlDataSource if ending == "jsonl" else textmix.ParquetDataSource
    steps = [textmix.CacheDatasetPlaceholder(keep=keep)]
    files = source({"train": folder / f"*.{ending}"})
    task = textmix.Task("web", files, {"targets": feature()}, steps, **options)
    if is_cached:
        textmix.cache_task(task, folder / "cache")
        textmix.add_global_cache_dirs([folder / "cache"])
    return task


@pytest.fixture
def web(tmp_path):
    return corpus(tmp_path, list(map(record, range(1000))))


def documents(batches):
    """Returns the index of each document, in the order in which they began."""
    return [token // SPAN - 1 for token in tokens(batches) if token % SPAN == 0]


def epoch(task, count=1, **options):
    loaders = hosts(task, count, num_epochs=1, batch_size=12, length=64, **options)
    return collections.Counter(documents(global_rows(loaders)))


def matching(test, count=1000):
    return collections.Counter(index for index in range(count) if test(record(index)))


# The reference. It spells the hashes out, as users rely on them never changing.
WORD = (1 << 64) - 1
OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, values: value in values,
    "not in": lambda value, values: value not in values,
}


def draw(document_id, use, depth):
    state = 0x9E3779B97F4A7C15
    for byte in document_id.encode():
        state = (state ^ byte) * 0xBF58476D1CE4E5B9 & WORD
        state ^= state >> 32
    state = state * 0x94D049BB133111EB & WORD
    state ^= state >> 31

    state = (state * 0x9E3779B97F4A7C15 & WORD) ^ seeds.derive("share", use, depth)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        state = (state ^ state >> shift) * factor & WORD
    return ((state ^ state >> 31) >> 11) / 2**53


def value_of(document, field):
    if field == "targets_tokens":
        return len(document["targets"])
    for key in field.split("."):
        document = (document or {}).get(key)
    return document


def copies_of(document, levels):
    def meets(field, name, value):
        stored = value_of(document, field)
        return stored is not None and OPERATORS[name](stored, value)

    copies = 1
    for depth, level in enumerate(levels):
        if level["where"] and not any(all(meets(*c) for c in group) for group in level["where"]):
            return 0
        if level["fraction"] is not None:
            copies *= draw(document["id"], "fraction", depth) < level["fraction"]
        repeats = 1 if level["repeats"] is None else level["repeats"]
        whole, share = divmod(document[repeats] if isinstance(repeats, str) else repeats, 1)
        copies *= int(whole) + (draw(document["id"], "repeats", depth) < share)
    return copies


def conditions(field, values):
    compared = st.tuples(st.just(field), st.sampled_from(list(OPERATORS)[:6]), values)
    listed = st.tuples(st.just(field), st.sampled_from(["in", "not in"]), st.lists(values))
    return compared | listed


CONDITIONS = st.one_of(
    conditions("topic", st.sampled_from([*TOPICS, "b"])),
    conditions("meta.score", st.sampled_from([0, 0.05, 0.5, 0.62, 1])),
    conditions("meta.is_clean", st.booleans()),
    conditions("targets_tokens", st.sampled_from([1, 4, 6.5, 2**40])),
)
LEVELS = st.fixed_dictionaries(
    {
        "where": st.none()
        | st.lists(st.lists(CONDITIONS, min_size=1, max_size=2), min_size=1, max_size=2),
        "fraction": st.sampled_from([None, None, 0, 0.3, 0.75, 1]),
        "repeats": st.sampled_from([None, None, 0, 0.5, 2, 2.5, "weight"]),
    }
)


def with_nulls(index):
    document = record(index)
    if index % 7 == 3:
        document["topic"] = None
    if index % 11 == 5:
        del document["meta"]["score"]
    if index % 13 == 6:
        document["meta"] = None
    return document


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_subsets_equal_a_plain_reference(tmp_path, ending):
    records = list(map(with_nulls, range(300)))
    web = corpus(tmp_path, records, ending)

    @settings(max_examples=40)
    @given(st.lists(LEVELS, min_size=1, max_size=2), st.integers(1, 3), st.integers(0, 9))
    def check(levels, lanes, seed):
        task = web
        for depth, level in enumerate(levels):
            task = task.subset(f"level{depth}", **level)
        copies = [copies_of(document, levels) for document in records]
        expected = +collections.Counter(dict(enumerate(copies)))

        assert epoch(task, use_cached=True, lanes=lanes, seed=seed) == expected
        if all(level["repeats"] != "weight" for level in levels):
            assert epoch(task, lanes=lanes, seed=seed) == expected
        lengths = [len(document["targets"]) for document in records]
        assert textmix.mixing_rate_num_examples(task) == sum(copies)
        assert textmix.mixing_rate_num_tokens(task) == np.dot(copies, lengths)

    check()


def relabelled(example):
    return {"text": example["text"], "grade": example["score"]}


@pytest.mark.parametrize("source", ["jsonl", "holdout", "memory"])
@pytest.mark.parametrize(
    ("steps", "field"),
    [
        ([], "score"),
        ([preprocessors.map_python(relabelled)], "grade"),
        ([preprocessors.template(text="{text}"), preprocessors.filter_python(bool)], "score"),
        ([functools.partial(preprocessors.rekey, key_map={"text": "text", "s": "score"})], "s"),
    ],
)
def test_a_null_matches_nothing_whichever_steps_hand_it_on(tmp_path, source, steps, field):
    records = [
        {"text": text, "score": score} for text, score in zip("abcd", [0, None, 1, 9], strict=True)
    ]
    records += [{"text": f"high {number}", "score": 9} for number in range(30)]
    write(tmp_path / "a.jsonl", records)
    files = textmix.JsonlDataSource({"train": tmp_path / "a.jsonl"})
    sources = {
        "jsonl": files,
        "holdout": files.with_holdout(test=0.1),
        "memory": textmix.InMemoryDataSource({"train": records}),
    }
    task = textmix.add_text_task("t", sources[source], BYTES, preprocessors=steps)
    textmix.cache_task(task, tmp_path, min_shards=2)
    textmix.add_global_cache_dirs([tmp_path])
    low = task.subset("low", where=[(field, "<", 5), ("targets_tokens", ">", 0)])
    for use_cached in (False, True):
        loader = make(low, num_epochs=1, use_cached=use_cached, shuffle=False)
        assert [token - 3 for token in tokens(rows(loader)) if token > 1] == list(b"ac")
    with pytest.raises(TextmixError, match=f"repeats names '{field}', which is null in some"):
        task.subset("weighted", repeats=field).get_cached_stats()


def test_a_subset_follows_the_versions_of_its_cache_by_document(tmp_path):
    def loader_of(state=None):
        web = corpus(tmp_path)
        law = web.subset("law", where=[("topic", "==", "law")], repeats=2)
        loader = make(Mixture("m", [law], 1, max_epochs=1), use_cached=True, lanes=2)
        if state:
            loader.set_state(state, allow_changes=True)
        return loader

    for name, first in [("0", 0), ("1", 200), ("2", 400)]:
        write(tmp_path / f"{name}.jsonl", list(map(record, range(first, first + 200))))
    textmix.cache_task(corpus(tmp_path, is_cached=False), tmp_path / "cache", min_shards=3)
    loader = loader_of()
    before = rows(loader, 3)

    # A file goes, a file arrives, and in a third the topics `law` and `art` are swapped.
    (tmp_path / "0.jsonl").unlink()
    write(tmp_path / "3.jsonl", list(map(record, range(600, 800))))
    swapped = {"law": "art", "art": "law"}
    edited = [r | {"topic": swapped.get(r["topic"], "x")} for r in map(record, range(200, 400))]
    write(tmp_path / "1.jsonl", edited)
    loader = loader_of(saved(loader))
    after = rows(loader, 3)
    write(tmp_path / "4.jsonl", list(map(record, range(800, 900))))
    after += rows(loader_of(saved(loader)))

    present = [*range(203, 400, 4), *range(400, 900, 4)]
    assert {token // SPAN - 1 for token in tokens(after)} <= set(present)
    given = collections.Counter(documents(before + after))
    assert [given[index] for index in present] == [2] * len(present)


def test_pruning_removes_the_lists_of_earlier_versions(tmp_path):
    for count in (10, 20):
        half = corpus(tmp_path, list(map(record, range(count)))).subset("half", fraction=0.5)
        textmix.cache_task(half, tmp_path / "cache")
    assert len(lists_in(tmp_path / "cache")) == 2
    versions.prune(str(tmp_path / "cache/web"))
    assert len(lists_in(tmp_path / "cache")) == 1
    assert epoch(half, use_cached=True) == epoch(half)
    assert not lists_in(textmix.files.home())


def test_a_fraction_is_the_same_as_files_arrive_and_lies_within_a_larger_one(web, tmp_path):
    tenth = epoch(web.subset("tenth", fraction=0.1))
    assert 70 < len(tenth) < 130
    assert tenth < epoch(web.subset("half", fraction=0.5), seed=1)

    write(tmp_path / "00.jsonl", list(map(record, range(1000, 1500))))
    grown = epoch(corpus(tmp_path).subset("tenth", fraction=0.1), use_cached=True)
    assert {index for index in grown if index < 1000} == set(tenth) != set(grown)


def test_each_use_of_a_share_draws_anew(web):
    half = web.subset("half", fraction=0.5)
    assert 200 < len(epoch(half.subset("quarter", fraction=0.5))) < 300
    assert 200 < len(epoch(web.subset("quarter", fraction=0.5, repeats=0.5))) < 300
    assert 200 < len(epoch(Mixture("capped", {half: 1}, max_epochs=0.5))) < 300


@pytest.mark.parametrize("use_cached", [False, True])
def test_copies_are_spread_over_the_epoch(web, use_cached):
    order = documents(rows(make(web.subset("x", repeats=3), num_epochs=1, use_cached=use_cached)))
    places = collections.defaultdict(list)
    for place, index in enumerate(order):
        places[index].append(place)
    assert np.mean([np.diff(own).min() for own in places.values()]) > 300


@pytest.mark.parametrize("use_cached", [False, True])
def test_the_copies_of_a_tiny_subset_are_spread_in_every_epoch(web, use_cached):
    task = web.subset("x", fraction=0.1, repeats=2)
    order = documents(rows(make(task, num_epochs=4, use_cached=use_cached)))
    assert np.mean(np.diff(order) == 0) < 0.03


def test_a_random_step_draws_anew_for_each_copy(tmp_path):
    def with_noise(example, rng):
        return {"targets": rng.integers(2, 1 << 30, 1, np.int32)}

    web = corpus(tmp_path, list(map(record, range(50))))
    steps = [*web.preprocessors, preprocessors.map_python(with_noise)]
    task = web.replace(preprocessors=steps).subset("x", repeats=3)
    assert len(set(tokens(rows(make(task, num_epochs=2, use_cached=True))))) == 300


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [0.01, 0.8])
def test_a_host_fetches_little_more_than_a_subset_from_an_object_store(tmp_path, store, fraction):
    targets = (np.arange(1, 4001)[:, None] * SPAN + np.arange(500)).astype(np.int32)
    pq.write_table(pa.table({"targets": list(targets)}), tmp_path / "0.parquet")
    task = corpus(tmp_path, ending="parquet", is_cached=False).subset("x", fraction=fraction)
    cache = f"{store.roots['s3']}/cache"
    textmix.cache_task(task, cache)
    textmix.add_global_cache_dirs([cache])

    store.sent_sizes.clear()
    given = rows(make(task, num_epochs=1, length=500, use_cached=True))
    assert sorted(tokens(given)) == sorted(tokens(rows(make(task, num_epochs=1, length=500))))
    assert sum(store.sent_sizes) < 2 * 4 * len(tokens(given)) + 100_000


@pytest.mark.parametrize("use_cached", [False, True])
def test_the_statistics_count_a_subsets_own_epochs_and_no_loss(web, use_cached):
    task = web.subset("law", where=[("topic", "==", "law")], fraction=0.5, repeats=2.5)
    loader = make(task, num_epochs=2, use_cached=use_cached)
    given = documents(rows(loader))
    stats = loader.stats()["tasks"]["law"]
    assert (stats["examples"], stats["epochs"], stats["examples_dropped"]) == (len(given), 2, 0)


@pytest.mark.parametrize("use_cached", [False, True])
def test_a_subset_shares_the_ids_and_the_exclusions_of_its_base(tmp_path, use_cached):
    web = corpus(tmp_path, list(map(record, range(100))), exclude=["doc-4", "doc-5"])
    law = web.subset("law", where=[("topic", "==", "law")], repeats=2)
    loader = make(law, num_epochs=1, use_cached=use_cached)
    batches = rows(loader)
    assert sorted(documents(batches)) == sorted([0, *range(8, 100, 4)] * 2)

    segments = loader.find(["doc-12", "doc-13"])
    assert {(each.task, each.id, each.line) for each in segments} == {("law", "doc-12", 13)}
    held = [t for s in segments for t in batches[s.step][s.row][s.start : s.stop]]
    assert sorted(held) == sorted(record(12)["targets"] * 2)
    for segment in loader.explain(1):
        assert segment.id == f"doc-{batches[1][segment.row][segment.start] // SPAN - 1}"


@pytest.mark.parametrize("use_cached", [False, True])
def test_a_subset_may_come_and_go_at_a_restore_but_not_change(web, use_cached):
    def loader_of(*tasks, state=None):
        loader = make(Mixture("m", tasks, 1, max_epochs=1), use_cached=use_cached, lanes=2)
        if state:
            loader.set_state(state, allow_changes=True)
        return loader

    law, art = (web.subset(name, where=[("topic", "==", name)]) for name in ("law", "art"))
    batches = []
    state = None
    for tasks, steps in [([law], 3), ([art], 3), ([law, art], None)]:
        loader = loader_of(*tasks, state=state)
        batches += rows(loader, steps)
        state = saved(loader)
    assert collections.Counter(documents(batches)) == matching(lambda r: r["topic"] in "law art")

    loader_of(web.subset("law", where=[["topic", "=", b"law"]], repeats=1), state=state)
    for changed in [web.subset("law", where=[("topic", "==", "code")]), web.subset("law")]:
        with pytest.raises(TextmixError, match=r"repeats of law changed.*another name"):
            loader_of(changed, state=state)
    assert rows(loader_of(web.subset("law2", where=[("topic", "==", "code")]), state=state))


@pytest.mark.slow
def test_workers_give_the_same_batches(web):
    task = web.subset("x", where=[("meta.score", "<", 0.5)], fraction=0.5, repeats=1.5)
    with make(task, num_epochs=1, workers=1) as loader:
        assert rows(loader) == rows(make(task, num_epochs=1))


def test_without_a_cache_rates_count_what_a_subset_gives(tmp_path):
    task = text_task("t", tmp_path / "t.txt", ["a", "bb", "ccc", "éééé"])
    long = task.subset("long", where=[("targets_tokens", ">", 2)], repeats=2)
    assert textmix.mixing_rate_num_examples(long) == 4
    assert textmix.mixing_rate_num_tokens(long) == 22
    assert textmix.mixing_rate_num_characters(long) == 14
    assert sorted(texts(textmix.get_dataset(long))) == ["ccc", "ccc", "éééé", "éééé"]


def test_only_the_documents_that_match_are_tokenized(tmp_path):
    class Counting(textmix.ByteVocabulary):
        seen = 0

        def _encode_block(self, column):
            Counting.seen += len(column)
            return super()._encode_block(column)

    write(tmp_path / "a.jsonl", [{"text": f"t{n}", "bucket": n % 50} for n in range(1000)])
    task = textmix.add_text_task("a", str(tmp_path / "a.jsonl"), Counting())
    assert len(texts(textmix.get_dataset(task.subset("b", where=[("bucket", "==", 7)])))) == 20
    assert Counting.seen == 20


def test_a_task_without_a_mark_is_judged_where_its_fields_are_there(tmp_path):
    examples = [{"text": "a" * size, "size": size} for size in range(1, 7)]
    steps = [preprocessors.template(targets="{text}"), preprocessors.tokenize_and_append_eos]
    source = textmix.InMemoryDataSource({"train": examples})
    task = textmix.Task("t", source, {"targets": textmix.Feature(BYTES)}, steps)
    where = [("size", ">", 2), ("targets_tokens", "<=", 5)]
    assert texts(textmix.get_dataset(task.subset("s", where=where))) == ["aaa", "aaaa"]


def test_token_files_have_fractions_and_lengths(tmp_path):
    with MegatronWriter(tmp_path / "ids", np.dtype("<i4")) as writer:
        sequences = pa.array([record(n)["targets"] for n in range(500)], pa.large_list(pa.int32()))
        writer.write(pa.StructArray.from_arrays([sequences], ["targets"]))
    source = textmix.MegatronDataSource({"train": tmp_path / "ids.bin"})
    task = textmix.Task("ids", source, {"targets": feature()})

    part = task.subset("part", fraction=0.2, repeats=2)
    given = epoch(part, count=2)
    assert set(given.values()) == {2} and 70 < len(given) < 130
    assert epoch(part, lanes=3, seed=1) == given
    assert textmix.mixing_rate_num_tokens(part) == sum(1 + n % 9 for n in given.elements())
    long = task.subset("long", where=[("targets_tokens", ">", 7)])
    assert epoch(long) == matching(lambda document: len(document["targets"]) > 7, 500)


@pytest.mark.slow
def test_steps_after_the_mark_see_only_the_subset(tmp_path):
    def doubled(dataset):
        return dataset.concatenate(dataset)

    lines = ["a", "bb", "ccc"]
    task = text_task("t", tmp_path / "t.txt", lines, after=[doubled])
    textmix.add_global_cache_dirs([tmp_path])
    long = task.subset("long", where=[("targets_tokens", ">", 1)])
    assert textmix.cache_task(long, tmp_path) == str(tmp_path / "t")
    for use_cached in (False, True):
        assert texts(textmix.get_dataset(long, use_cached=use_cached)) == ["bb", "ccc"] * 2


def test_a_subset_with_other_steps_has_a_cache_of_its_own(tmp_path):
    task = text_task("t", tmp_path / "t.txt", ["a", "bb", "ccc"])
    long = task.subset("long", where=[("targets_tokens", ">", 2)])
    steps = [preprocessors.template(targets="{text}!"), *task.preprocessors[1:]]
    loud = long.replace(name="loud", preprocessors=steps)
    textmix.add_global_cache_dirs([tmp_path])
    assert textmix.cache_task(loud, tmp_path) == str(tmp_path / "loud")
    assert texts(textmix.get_dataset(loud, use_cached=True)) == ["bb!", "ccc!"]


def lists_in(folder):
    return sorted(folder.glob("**/*.rows"))


def test_one_pass_makes_the_lists_of_all_subsets_and_keeps_them_at_home(web):
    buckets = [web.subset(f"b{n}", where=[("targets_tokens", "==", n)]) for n in range(1, 10)]
    faulty = web.subset("faulty", where=[("no_field", "==", 1)])
    assert buckets[2].get_cached_stats() == {
        "examples": 111,
        "targets_tokens": 333,
        "targets_max_tokens": 3,
    }
    assert len(lists_in(textmix.files.home())) == 9
    mixture = Mixture("m", buckets, textmix.mixing_rate_num_tokens)
    assert epoch(mixture, use_cached=True) == matching(bool)
    with pytest.raises(TextmixError, match="no_field"):
        faulty.get_cached_stats()


def test_the_command_puts_the_lists_into_the_cache_once_an_array_has_ended(tmp_path, capsys):
    web = corpus(tmp_path, list(map(record, range(100))), is_cached=False)
    topics = [web.subset(f"t{n}", where=[("topic", "==", t)]) for n, t in enumerate(TOPICS)]
    textmix.MixtureRegistry.add("mix", topics, 1)
    command = ["cache", "--tasks=mix", f"--output_cache_dir={tmp_path}/cache"]
    for job in ("0/2", "1/2"):
        main.main([*command, f"--job={job}"])
    assert not lists_in(tmp_path / "cache")

    main.main(command)
    assert "web: made 4 lists of subsets" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["web"]
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    assert epoch("mix", use_cached=True) == matching(bool, 100)
    assert not lists_in(textmix.files.home())


def test_a_long_list_is_written_in_parts(tmp_path):
    count = 150_000
    table = {"targets": [[n + 2] for n in range(count)], "copies": np.arange(count) % 3}
    pq.write_table(pa.table(table), tmp_path / "0.parquet")
    task = corpus(tmp_path, ending="parquet").subset("x", repeats="copies")
    in_order = tokens(rows(make(task, length=4096, num_epochs=1, shuffle=False, use_cached=True)))
    assert in_order == [n + 2 for copy in (0, 1) for n in range(count) if n % 3 > copy]


@pytest.mark.parametrize("position", [8, -30, -1])
def test_a_damaged_list_is_named(web, position):
    task = web.subset("x", fraction=0.5)
    epoch(task, use_cached=True)
    (path,) = lists_in(textmix.files.home())
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.unlink()
    path.write_bytes(content)
    with pytest.raises(TextmixError, match=f"{path.name} is damaged. Delete it"):
        epoch(task, use_cached=True)


@pytest.mark.parametrize("use_cached", [False, True])
@pytest.mark.parametrize(
    ("where", "message"),
    [
        (("topik", "==", "law"), r"'topik'.*Did you mean 'topic'\?.*meta.score \(numbers\)"),
        (("weight", ">", 1), r"'weight'.*The fields are .*topic \(text\)\. .*`keep`"),
        (("meta", "==", 1), "'meta', which is no field with one value"),
        (
            ("topic", "==", 3),
            r"value 3, needs numbers in the field 'topic', which holds text\. The",
        ),
        (("meta.score", "in", [1, "2"]), "needs text in the field 'meta.score', which holds numb"),
        (("meta.is_clean", "==", 1), "which holds true or false"),
    ],
)
def test_a_bad_filter_is_an_error_before_the_first_batch(tmp_path, use_cached, where, message):
    web = corpus(tmp_path, list(map(record, range(9))), keep=["topic", "meta"])
    with pytest.raises(TextmixError, match=f"Task 'bad', split 'train': .*{message}"):
        make(web.subset("bad", where=[where]), use_cached=use_cached)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ("topic", "==", "law")}, "where must be a list such as"),
        ({"where": "topic == 'law'"}, "where must be a list such as"),
        ({"where": []}, "where must be a list such as"),
        ({"where": [("topic", "law")]}, r"where needs \(field, operator, value\)"),
        ({"where": [("topic", "~", "law")]}, "where has the operator '~'"),
        ({"where": [("topic", "in", "law")]}, "where needs a list of values"),
        ({"where": [("topic", "==", None)]}, "where compares with text.*not with None"),
        ({"fraction": 10}, "fraction must be a number from 0 to 1, not 10"),
        ({"repeats": -1}, "repeats must be a number from 0 to 1,000"),
        ({"repeats": 1001}, "repeats must be a number from 0 to 1,000"),
    ],
)
def test_a_bad_definition_is_refused_at_once(options, message):
    with pytest.raises(TextmixError, match=f"Task 'bad': {message}"):
        token_task("t", [[2]]).subset("bad", **options)


@pytest.mark.parametrize("value", [-1, 1001])
def test_repeats_from_a_field_need_a_cache_and_a_value_in_range(tmp_path, value):
    web = corpus(tmp_path, [record(1), record(2) | {"weight": value}])
    task = web.subset("x", repeats="weight")
    with pytest.raises(TextmixError, match="repeats='weight' names a field, which needs a cache"):
        make(task)
    with pytest.raises(TextmixError, match=f"Task 'x'.*'weight', which holds {value} in a doc"):
        make(task, use_cached=True)


def test_a_fraction_needs_ids():
    def source(split, shuffle_files):
        return textmix.get_dataset(token_task("inner", [[2], [3]]))

    task = textmix.Task("t", textmix.FunctionDataSource(source, ["train"]), {"targets": feature()})
    with pytest.raises(TextmixError, match=r"Task 'half'.*needs their ids"):
        make(task.subset("half", fraction=0.5))


@pytest.mark.parametrize("use_cached", [False, True])
def test_inspect_shows_the_sizes_of_subsets_and_warns_of_an_empty_one(web, use_cached):
    tasks = [
        web.subset("law", where=[("topic", "==", "law")], repeats=2),
        web.subset("half", fraction=0.5),
        web.subset("none", where=[("topic", "==", "lore")]),
    ]
    report = inspect(Mixture("m", tasks, 1), use_cached=use_cached, sample_size=100)
    sizes = {task["name"]: task["examples"] for task in report["tasks"]}
    expected = {"law": 500, "half": len(epoch(tasks[1])), "none": 0}
    assert sizes == (expected if use_cached else pytest.approx(expected, rel=0.3))
    assert [(each["kind"], each["tasks"]) for each in report["warnings"]] == [("empty", ["none"])]

    with pytest.raises(TextmixError, match=r"Task 'none'.*cannot repeat endlessly"):
        list(itertools.islice(make(tasks[2], use_cached=use_cached), 1))


def test_the_commands_show_and_export_a_subset(web, tmp_path, capsys):
    law = web.subset("law", where=[("topic", "==", "law")], repeats=2)
    textmix.TaskRegistry.add_provider("law", law)
    textmix.MixtureRegistry.add("staged", {law: 1}, stages={5: {web: 1}}, stage_unit="steps")
    assert main.main(["show", "--tasks=staged", "--sequence_length=16", "--use_cached"]) == 0
    assert "Example 1" in capsys.readouterr().out

    out = tmp_path / "out"
    command = ["export", "--tasks=law", "--format=megatron", f"--output_dir={out}", "--use_cached"]
    assert main.main(command) == 0
    source = textmix.MegatronDataSource({"train": out / "*.bin"})
    exported = epoch(textmix.Task("exported", source, {"targets": feature()}))
    assert exported == dict.fromkeys(range(0, 1000, 4), 2)


def test_subsets_that_get_another_vocabulary_share_one_new_cache(tmp_path):
    task = text_task("t", tmp_path / "t.txt", ["a", "bb", "ccc"])
    parts = [task.subset(f"s{size}", where=[("targets_tokens", "==", size)]) for size in (1, 3)]
    other = textmix.mixture_or_task_with_new_vocab(Mixture("m", parts, 1), "new", new_vocab=BYTES)
    folders = {textmix.cache_task(part, tmp_path) for part in other.tasks}
    assert folders == {str(tmp_path / "new.t")}
    textmix.add_global_cache_dirs([tmp_path])
    assert sorted(texts(textmix.get_dataset(other, use_cached=True))) == ["a", "ccc"]


def test_a_fractional_cap_holds_across_versions(tmp_path):
    def loader_of():
        return make(Mixture("m", [corpus(tmp_path)], 1, max_epochs=0.5), use_cached=True)

    write(tmp_path / "0.jsonl", list(map(record, range(200))))
    first = loader_of()
    batches = rows(first, 2)
    write(tmp_path / "1.jsonl", list(map(record, range(200, 400))))
    second = loader_of()
    second.set_state(saved(first), allow_changes=True)
    assert sorted(documents(batches + rows(second))) == sorted(documents(rows(loader_of())))


def test_ready_tasks_have_subsets(tmp_path):
    def chat(number):
        messages = [
            {"role": "user", "content": "Q"},
            {"role": "assistant", "content": "A" * number},
        ]
        return {"messages": messages, "grade": number % 4}

    write(tmp_path / "chats.jsonl", list(map(chat, range(1, 41))))
    write(tmp_path / "ids.parquet", [{"input_ids": [5] * n, "grade": n % 4} for n in range(1, 41)])
    np.concatenate([[7] * n + [1] for n in range(40)]).astype("<u2").tofile(tmp_path / "raw.bin")
    roles = {"user": ("U:", "\n"), "assistant": ("A:", "\n")}
    graded = [("grade", "==", 1)]
    short = [("targets_tokens", "<=", 10)]
    tasks = {
        textmix.add_chat_task("chat", str(tmp_path / "chats.jsonl"), BYTES, roles=roles): graded,
        textmix.add_token_task("table", str(tmp_path / "ids.parquet"), BYTES): graded,
        textmix.add_token_task("raw", str(tmp_path / "raw.bin"), BYTES, dtype="uint16"): short,
    }
    textmix.add_global_cache_dirs([tmp_path])
    for task, where in tasks.items():
        textmix.cache_task(task, tmp_path)
        given = []
        for use_cached in (False, True):
            loader = textmix.Loader(
                task.subset("part", where=where, repeats=2.5),
                sequence_length=64,
                batch_size=4,
                num_epochs=1,
                use_cached=use_cached,
            )
            list(loader)
            given.append(loader.stats()["tasks"]["part"])
        assert given[0] == given[1]
        assert 20 < given[0]["examples"] < 30


def test_a_field_whose_nulls_a_cache_does_not_know_is_an_error(tmp_path):
    write(tmp_path / "a.jsonl", [{"text": "a"} | {f"f{number:02}": 1 for number in range(70)}])
    task = textmix.add_text_task("t", tmp_path / "a.jsonl", BYTES)
    textmix.cache_task(task, tmp_path)
    textmix.add_global_cache_dirs([tmp_path])
    assert task.subset("early", where=[("f00", "==", 1)]).get_cached_stats()["examples"] == 1
    with pytest.raises(TextmixError, match="nulls of only 63 fields, and 'f69'"):
        task.subset("late", where=[("f69", "==", 1)]).get_cached_stats()
