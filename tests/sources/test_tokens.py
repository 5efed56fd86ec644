"""Files of token ids, and the export that writes them."""

import itertools
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import textmix
from tests.helpers import rows_of, unpacked
from tests.token_files import write_megatron
from textmix import MegatronDataSource, ShardInfo, TextmixError, TokenArrayDataSource

DOCUMENTS = [[5, 6, 0], [7, 8, 0, 0], [9, 0]]
FEATURES = {"targets": textmix.Feature(textmix.PassThroughVocabulary(1 << 16), add_eos=False)}


def targets(examples):
    return [example["targets"] for example in examples]


def loader_of(task, **options):
    converter = textmix.LMFeatureConverter(pack=textmix.Packing("concat"))
    shapes = {"sequence_length": {"targets": 16}, "batch_size": 2, "num_epochs": 1}
    return textmix.Loader(task, feature_converter=converter, **shapes | options)


@pytest.mark.parametrize("use_cached", [False, True])
def test_a_document_that_ends_in_eos_gets_no_second(tmp_path, use_cached):
    source = write_megatron(tmp_path / "a", [[[5, 6, 1]], [[7]]])
    features = {"targets": textmix.Feature(textmix.PassThroughVocabulary(10, eos_id=1))}
    steps = [textmix.CacheDatasetPlaceholder(), textmix.preprocessors.append_eos]
    task = textmix.Task("t", source, features, steps)
    textmix.cache_task(task, tmp_path / "cache")
    textmix.set_global_cache_dirs([tmp_path / "cache"])

    (batch,) = loader_of(task, shuffle=False, use_cached=use_cached)
    assert batch["decoder_target_tokens"][0, :6].tolist() == [5, 6, 1, 7, 1, 0]


@given(documents=st.lists(st.lists(st.lists(st.integers(0, 99), max_size=30), max_size=3)))
def test_megatron_documents_join_their_sequences(tmp_path, read, tiny_pieces, documents):
    source = write_megatron(tmp_path / "a", documents)
    shards = [targets(read(source, shard=ShardInfo(index, 2))) for index in range(2)]
    assert shards[0] + shards[1] == [list(itertools.chain(*each)) for each in documents]
    assert source.num_input_examples("train") == len(documents)


@given(ids=st.lists(st.sampled_from([0, *range(1, 30)]), max_size=400), length=st.integers(1, 70))
def test_an_array_is_cut_after_each_eos_before_each_bos_or_every_length(
    tmp_path, read, tiny_pieces, monkeypatch, ids, length
):
    monkeypatch.setattr(textmix.formats.token_arrays, "_SLACK", 2)
    np.save(tmp_path / "a.npy", np.array(ids, ">i8"))
    np.array(ids, np.uint16).tofile(tmp_path / "a.bin")
    edges = sorted({0, len(ids), *(at + 1 for at, each in enumerate(ids) if each == 0)})
    starts = sorted({0, len(ids), *(at for at, each in enumerate(ids) if each == 0)})
    for name, options in [("a.npy", {}), ("a.bin", {"dtype": "uint16"})]:
        source = TokenArrayDataSource({"train": tmp_path / name}, eos_id=0, **options)
        assert targets(read(source)) == [ids[a:b] for a, b in itertools.pairwise(edges)]
        source = TokenArrayDataSource(tmp_path / name, bos_id=0, **options)
        assert targets(read(source)) == [ids[a:b] for a, b in itertools.pairwise(starts)]
        source = TokenArrayDataSource(tmp_path / name, length=length, **options)
        assert targets(read(source)) == [ids[at : at + length] for at in range(0, len(ids), length)]


def test_a_damaged_index_is_named(tmp_path, read):
    source = write_megatron(tmp_path / "a", [[each] for each in DOCUMENTS])
    whole = (index := tmp_path / "a.idx").read_bytes()
    damaged = [whole[:size] for size in (0, 20, len(whole) - 1)]
    damaged += [whole[:at] + bytes([whole[at] ^ 64]) + whole[at + 1 :] for at in range(len(whole))]
    for content in damaged:
        index.write_bytes(content)
        with pytest.raises(TextmixError, match=r"a\.idx is damaged"):
            read(source)
    index.write_bytes(whole)
    (tmp_path / "a.bin").write_bytes(bytes(16))
    with pytest.raises(TextmixError, match=r"the 16 bytes of .*a\.bin"):
        read(source)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.arange(4), {}, "pass eos_id or length"),
        (np.ones(4), {"length": 2}, "float64"),
        (np.arange(4), {"length": 2, "dtype": "uint16"}, "int64, not uint16"),
        (np.array([1 << 40]), {"length": 2}, "no token id"),
        (np.arange(4, dtype="u2"), {"eos_id": 100_000}, "never eos_id"),
    ],
)
def test_an_array_that_would_be_misread_is_refused(tmp_path, read, array, options, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(TextmixError, match=message):
        read(TokenArrayDataSource(tmp_path / "a.npy", **options))


def test_token_sources_never_strip_an_id_even_beside_a_task_that_does(tmp_path):
    source = write_megatron(tmp_path / "a", [[each] for each in DOCUMENTS])
    task = textmix.Task("ids", source, FEATURES)
    padded = textmix.Task(
        "padded", textmix.InMemoryDataSource({"train": [{"targets": [3, 0]}]}), FEATURES
    )
    for provider, more in [(task, []), (textmix.Mixture("both", [task, padded], 1), [[3]])]:
        rows = rows_of(
            textmix.Loader(provider, sequence_length={"targets": 16}, batch_size=1, num_epochs=1)
        )
        assert sorted(each for (each,) in unpacked(rows)) == more + DOCUMENTS


@pytest.mark.parametrize(("pad_id", "tokens", "cut"), [(None, 9, 0), (0, 5, 4)])
def test_stripping_is_counted_and_pad_id_none_turns_it_off(pad_id, tokens, cut):
    vocabulary = textmix.PassThroughVocabulary(10, pad_id=pad_id)
    source = textmix.InMemoryDataSource({"train": [{"targets": each} for each in DOCUMENTS]})
    loader = loader_of(textmix.Task("ids", source, {"targets": textmix.Feature(vocabulary, False)}))
    assert sum(int(batch["decoder_loss_weights"].sum()) for batch in loader) == tokens
    found = loader.stats()["tasks"]["ids"]
    assert (found["tokens"], found["tokens_cut"]) == (tokens, cut)


@pytest.mark.parametrize("kind", ["megatron", "npy"])
@pytest.mark.parametrize("use_cached", [False, True])
def test_token_files_are_cached_resumed_and_traced(tmp_path, tiny_pieces, kind, use_cached):
    documents = [[number] * (number % 7 + 1) + [0] for number in range(1, 200)]
    source = write_megatron(tmp_path / "a", [[each] for each in documents])
    if kind == "npy":
        source = TokenArrayDataSource(tmp_path / "a.bin", dtype=np.uint16, eos_id=0)
    task = textmix.Task("ids", source, FEATURES, [textmix.CacheDatasetPlaceholder()])
    textmix.cache_task(task, tmp_path / "cache")
    textmix.set_global_cache_dirs([tmp_path / "cache"])
    first, second = (loader_of(task, lanes=2, use_cached=use_cached) for _ in range(2))
    offsets = [0, *itertools.accumulate(map(len, documents))]
    for batch in itertools.islice(first, 10):
        for each in first.explain():
            number = offsets.index(each.line) + 1 if kind == "npy" else each.line
            tokens = batch["decoder_target_tokens"][each.row, each.start : each.stop]
            assert set(tokens) <= {0, number}
            assert each.id == f"a.bin{'@' if kind == 'npy' else ':'}{each.line}"
            assert each.path == str(tmp_path / "a.bin")
    second.set_state(first.get_state())
    np.testing.assert_equal(list(second), list(first))
    assert second.stats()["tasks"]["ids"]["tokens"] == sum(map(len, documents))


TASKS = """
import textmix
from textmix import preprocessors as p

steps = [p.template(targets="{text}"), p.tokenize, p.append_eos_after_trim]
features = {"targets": textmix.Feature(textmix.ByteVocabulary())}
textmix.TaskRegistry.add("t", textmix.TextLineDataSource({"train": "a.txt"}), features, steps)
"""
LINES = ["a" * 5000, "", "bc", "d"]
TOKENS = [[*(byte + 3 for byte in line.encode()), 1] for line in LINES]


@pytest.fixture
def export(tmp_path, python):
    (tmp_path / "tasks_here.py").write_text(TASKS)
    (tmp_path / "a.txt").write_text("".join(f"{line}\n" for line in LINES))

    def run(*flags):
        given = ["--module_import=tasks_here.py", "--output_dir=out", "--noshuffle", *flags]
        python("-m", "textmix", "export", *given)
        return json.loads((tmp_path / "out/export.json").read_text())

    return run


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["megatron", "npy"])
def test_an_export_of_documents_holds_them_whole(export, tmp_path, read, kind):
    found = export(f"--format={kind}", "--num_shards=2", "--sequence_length=targets=8")
    assert (found["documents"], found["dtype"]) == (4, "uint16")
    source = MegatronDataSource({"train": tmp_path / "out/train-*"})
    if kind == "npy":
        assert np.load(tmp_path / "out" / found["files"][1]).tolist() == TOKENS[1] + TOKENS[3]
        source = TokenArrayDataSource({"train": tmp_path / "out/*.npy"}, eos_id=found["eos_id"])
    assert targets(read(source)) == TOKENS[::2] + TOKENS[1::2]


@pytest.mark.slow
def test_an_export_to_parquet_holds_packed_rows(export, tmp_path):
    found = export("--format=parquet", "--sequence_length=targets=6")
    rows = pq.read_table(tmp_path / "out" / found["files"][0]).to_pylist()
    pieces = [TOKENS[0][start : start + 6] for start in range(0, len(TOKENS[0]), 6)]
    assert sorted(piece for (piece,) in unpacked(rows)) == sorted([*pieces, *TOKENS[1:]])


@pytest.mark.slow
def test_megatron_core_reads_our_export_and_we_read_what_it_builds(export, tmp_path, read):
    theirs = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    export("--format=megatron")
    dataset = theirs.IndexedDataset(str(tmp_path / "out/train-00000-of-00001"))
    assert [dataset[index].tolist() for index in range(len(dataset))] == TOKENS
    assert dataset.document_indices.tolist() == [0, 1, 2, 3, 4]
    builder = theirs.IndexedDatasetBuilder(str(tmp_path / "b.bin"), dtype=np.int32)
    for document in DOCUMENTS:
        builder.add_document(np.array(document), [1, len(document) - 1])
    builder.finalize(str(tmp_path / "b.idx"))
    source = MegatronDataSource({"train": tmp_path / "b"})
    assert targets(read(source)) == DOCUMENTS
    (batch,) = loader_of(textmix.Task("by_index", source, FEATURES), shuffle=False)
    assert batch["decoder_target_tokens"][0, :9].tolist() == list(itertools.chain(*DOCUMENTS))
    assert batch["decoder_segment_ids"][0, :10].tolist() == [1, 1, 1, 2, 2, 2, 2, 3, 3, 0]


@pytest.mark.parametrize(
    ("written", "stated", "highest"),
    [("<i4", "<u2", 50_000), ("<i4", "<u2", 200_000), ("<i8", "<i4", 500), ("<i8", "<u2", 500)],
)
def test_a_raw_file_of_wider_ids_than_stated_is_refused(tmp_path, read, written, stated, highest):
    ids = np.random.default_rng(0).integers(highest, size=200).astype(written)
    ids.tofile(tmp_path / "ids.bin")
    with pytest.raises(TextmixError, match=r"ids\.bin.*wider than"):
        read(TokenArrayDataSource(tmp_path / "ids.bin", dtype=stated, length=200))
    right = TokenArrayDataSource(tmp_path / "ids.bin", dtype=written, length=200)
    assert read(right) == [{"targets": ids.tolist()}]
