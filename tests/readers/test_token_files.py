"""Megatron's, datatrove's and raw files of rows, read by their index."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from tests.token_files import VOCABULARY, bytes_in, count_reads, write_datatrove, write_megatron
from textmix import ShardInfo, TextmixError
from textmix.inspection import report
from textmix.order import defaults, windows

WRITTEN_BY_DATATROVE = Path(__file__).parents[1] / "fixtures/datatrove"
PLAIN = {"targets": textmix.Feature(VOCABULARY, add_eos=False)}


@pytest.fixture
def small_windows(monkeypatch):
    """Has a few documents be dealt in runs, as a large split's are."""
    monkeypatch.setattr(windows, "TINY_BYTES", 0)
    monkeypatch.setattr(defaults, "WINDOW_BYTES", 256)
    monkeypatch.setattr(defaults, "WIDE_WINDOW_BYTES", 512)
    monkeypatch.setattr(defaults, "_LEAST_WIDE_WINDOW_BYTES", 128)
    monkeypatch.setattr(defaults, "_SHORT_RUN_RANGE", (64, 64))


def loader_of(task, length=8, **options):
    converter = textmix.LMFeatureConverter(pack=textmix.Packing(window=4), bos_id=0)
    options = {"batch_size": 6, "num_epochs": 1, **options}
    return textmix.Loader(task, sequence_length=length, feature_converter=converter, **options)


def tokens_in(batches):
    return [
        token
        for batch in batches
        for token in batch["decoder_target_tokens"][batch["decoder_segment_ids"] > 0].tolist()
    ]


def write(kind, folder, by_file):
    """Returns the source of some files, each a list of documents. Their types differ."""
    for number, documents in enumerate(by_file):
        prefix = folder / f"part{number}"
        if kind == "datatrove":
            write_datatrove(prefix, documents, ["<u2", "<u4"][number % 2])
        elif kind == "megatron":
            halves = [[each[: len(each) // 2], each[len(each) // 2 :]] for each in documents]
            write_megatron(prefix, halves, *[(8, "<u2"), (5, "<i8")][number % 2])
        else:
            ids = [token for each in documents for token in each]
            np.save(prefix, np.array(ids, ["<u2", ">i4"][number % 2]))

    if kind == "rows":
        return textmix.TokenArrayDataSource(folder / "*.npy", length=5)
    source_class = {
        "datatrove": textmix.DatatroveDataSource,
        "megatron": textmix.MegatronDataSource,
    }
    return source_class[kind](folder / "*")


def numbered(lengths_by_file):
    """Returns documents in which no token comes twice."""
    tokens = itertools.count(1)
    return [[list(itertools.islice(tokens, n)) for n in lengths] for lengths in lengths_by_file]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["megatron", "datatrove", "rows"])
@settings(max_examples=12)
@given(
    lengths=st.lists(st.lists(st.integers(0, 20), max_size=25), min_size=1, max_size=4),
    lanes=st.sampled_from([1, 2, 6]),
    hosts=st.tuples(st.sampled_from([1, 2]), st.sampled_from([1, 3])),
    shuffle=st.booleans(),
    stop=st.integers(0, 4),
)
def test_each_token_comes_once_through_a_restore_on_other_hosts(
    tmp_path_factory, small_windows, kind, lengths, lanes, hosts, shuffle, stop
):
    lengths[-1].append(3)
    task = textmix.Task("ids", write(kind, tmp_path_factory.mktemp(kind), numbered(lengths)), PLAIN)
    before, after = (
        [
            loader_of(task, lanes=lanes, shuffle=shuffle, shard_info=ShardInfo(i, n))
            for i in range(n)
        ]
        for n in hosts
    )
    assert before[0]._now.point().engine.is_indexed

    tokens = [token for host in before for token in tokens_in(itertools.islice(host, stop))]
    for host in after:
        host.set_state([each.get_state() for each in before])
        tokens += tokens_in(host)
    assert sorted(tokens) == list(range(1, sum(map(sum, lengths)) + 1))


@pytest.mark.parametrize("kind", ["megatron", "datatrove", "rows"])
def test_a_store_and_a_step_that_needs_tokens_change_no_batch(tmp_path, small_windows, store, kind):
    source = write(kind, tmp_path, numbered([[3, 11, 1, 7] * 9, [], [20, 2] * 8]))
    for path in tmp_path.iterdir():
        store.objects[f"ids/{path.name}"] = path.read_bytes()
    remote = type(source)(f"{store.roots['s3']}/ids/*", **({"length": 5} if kind == "rows" else {}))
    keep_all = textmix.preprocessors.filter_python(lambda example: True)

    def read(source, *steps):
        loader = loader_of(textmix.Task("ids", source, PLAIN, steps), lanes=2)
        return [(batch, [each.id for each in loader.explain()]) for batch in loader]

    np.testing.assert_equal(read(remote), read(source))
    np.testing.assert_equal(read(source, keep_all), read(source))


class WithBos(textmix.PassThroughVocabulary):
    bos_id = 2


def test_eos_and_bos_surround_documents_that_are_read_in_parts(tmp_path, small_windows):
    documents = [[number] * (number % 13 + 1) + [1] * (number % 2) for number in range(3, 40)]
    vocabulary = WithBos(50, eos_id=1)
    features = {"targets": textmix.Feature(vocabulary, add_bos=True)}
    source = write("datatrove", tmp_path, [documents])
    task = textmix.Task("ids", source, features, [textmix.preprocessors.append_eos])

    wanted = [[2, *[number] * (number % 13 + 1), 1] for number in range(3, 40)]
    assert sorted(tokens_in(loader_of(task, 4))) == sorted(itertools.chain(*wanted))


@pytest.mark.parametrize("kind", ["megatron", "datatrove", "rows"])
def test_counting_seeking_and_finding_read_no_token(tmp_path, monkeypatch, small_windows, kind):
    source = write(kind, tmp_path, numbered([[5] * 300, [], [5] * 300]))
    task = textmix.Task("ids", source, PLAIN)
    loader = loader_of(task)
    name = {"megatron": "part2.bin:2", "datatrove": "part2.ds:2", "rows": "part2.npy@5"}[kind]
    sizes = count_reads(monkeypatch)

    assert textmix.mixing_rate_num_tokens(task) == 3000
    assert textmix.mixing_rate_num_examples(task) == 600
    loader.seek(100)
    (segment,) = loader.find([name])
    assert segment.id == name
    assert name in [each.id for each in loader.explain(segment.step)]
    assert not any(bytes_in(sizes, ending) for ending in (".bin", ".ds", ".npy"))

    loader.seek(segment.step)
    row = next(loader)["decoder_target_tokens"][segment.row]
    assert row[segment.start : segment.stop].tolist() == [1506, 1507, 1508, 1509, 1510]


def test_inspect_reads_no_more_tokens_for_a_longer_run(tmp_path, monkeypatch, small_windows):
    task = textmix.Task("ids", write("megatron", tmp_path, numbered([[5] * 3000] * 2)), PLAIN)
    sizes = count_reads(monkeypatch)

    def read(steps):
        sizes.clear()
        shapes = {"sequence_length": {"targets": 10}, "batch_size": 4}
        assert report.inspect(task, steps=steps, sample_size=20, **shapes)["run"]["exact"]
        return bytes_in(sizes, ".bin")

    assert read(10) == read(700)


def test_a_host_of_a_shared_lane_reads_only_its_own_tokens(tmp_path, monkeypatch, small_windows):
    task = textmix.Task("ids", write("megatron", tmp_path, numbered([[4, 12, 8] * 256])), PLAIN)
    loader = loader_of(task, batch_size=16, shard_info=ShardInfo(5, 16))
    sizes = count_reads(monkeypatch)

    tokens = tokens_in(loader)
    assert loader.get_state()["settings"]["lanes"] == 1
    assert 2 * len(tokens) <= bytes_in(sizes, ".bin") < 2.4 * len(tokens)


def test_an_id_outside_the_vocabulary_names_its_document(tmp_path):
    source = write("megatron", tmp_path, [[[5, 6], [7, 99], [8]]])
    features = {"targets": textmix.Feature(textmix.PassThroughVocabulary(50), add_eos=False)}
    with pytest.raises(TextmixError, match=r"part0\.bin, document 2: .*holds the id 99"):
        next(loader_of(textmix.Task("ids", source, features)))


def test_a_file_that_is_rewritten_in_mid_run_is_noticed(tmp_path, small_windows):
    task = textmix.Task("ids", write("megatron", tmp_path, numbered([[5] * 3000])), PLAIN)
    loader = loader_of(task)
    next(loader)
    os.utime(tmp_path / "part0.bin", ns=(0, 0))
    with pytest.raises(TextmixError, match=r"part0\.bin was changed"):
        list(loader)


@pytest.mark.parametrize(("folder", "shift"), [("narrow", 0), ("wide", 70_000), ("merged", 0)])
@pytest.mark.parametrize("ending", ["", "/", "/*", "/*.ds"])
def test_what_datatrove_wrote_is_read_back(folder, shift, ending):
    vocabulary = textmix.PassThroughVocabulary(100 + shift, eos_id=0)
    task = textmix.add_token_task("ids", f"{WRITTEN_BY_DATATROVE / folder}{ending}", vocabulary)
    converter = textmix.LMFeatureConverter(pack=False)
    (batch,) = textmix.Loader(
        task, sequence_length=6, feature_converter=converter, batch_size=40, num_epochs=1
    )

    rows = batch["decoder_target_tokens"]
    documents = [
        row[kept > 0].tolist()
        for row, kept in zip(rows, batch["decoder_loss_weights"], strict=True)
    ]
    assert sorted(documents) == [[n + shift] * (n % 5 + 1) + [0] for n in range(1, 41)]


def test_datatroves_other_files_are_not_taken_for_ids():
    source = textmix.TokenArrayDataSource(WRITTEN_BY_DATATROVE / "wide/*", dtype="u4", eos_id=0)
    with pytest.raises(TextmixError, match=r"\.ds\.index describes .* DatatroveDataSource"):
        source.num_input_examples("train")


@pytest.mark.parametrize(
    ("ends", "fault"),
    [([2, 4, 7], "lists 7 ids"), ([4, 2, 6], "out of order"), ([2, 9, 6], "out of order")],
)
def test_a_damaged_index_of_datatrove_is_named(tmp_path, ends, fault):
    source = write("datatrove", tmp_path, [[[1, 2], [3, 4], [5, 6]]])
    np.array(ends, "<u8").tofile(tmp_path / "part0.ds.index")
    with pytest.raises(TextmixError, match=rf"part0\.ds\.index is damaged: .*{fault}"):
        next(loader_of(textmix.Task("ids", source, PLAIN)))
