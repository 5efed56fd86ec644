"""Ids that another program made, in a column or in a token file, reach the model as they are."""

import functools
import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import textmix
from tests import stored
from tests.stored import GPT2_IDS, E, given, write_table
from tests.token_files import write_megatron
from textmix import Task, TextmixError, TokenArrayDataSource, preprocessors

ENDED = {"targets": textmix.Feature(GPT2_IDS)}
PLAIN = {"targets": textmix.Feature(GPT2_IDS, add_eos=False)}
MASKED = PLAIN | {"loss_mask": textmix.ContinuousFeature(aligned_with="targets")}
MARK = textmix.CacheDatasetPlaceholder()
LM = textmix.LMFeatureConverter()
CAUSAL = textmix.CausalLMFeatureConverter()
EOS_STEPS = [
    preprocessors.append_eos,
    preprocessors.append_eos_after_trim,
    preprocessors.tokenize_and_append_eos,
]


def rekey(**key_map):
    return functools.partial(preprocessors.rekey, key_map=key_map)


AS_TARGETS = rekey(targets="input_ids")


@pytest.fixture
def column(tmp_path):
    def source(*records):
        return textmix.JsonlDataSource({"train": write_table(tmp_path / "a.jsonl", records)})

    return source


@pytest.fixture
def flat(tmp_path):
    def source(ids, **options):
        np.save(tmp_path / "a.npy", np.array(ids, np.uint16))
        return TokenArrayDataSource(tmp_path / "a.npy", **options)

    return source


@pytest.fixture(params=[False, True], ids=["files", "cache"])
def reading(request, tmp_path):
    """Returns a function that readies a task, and gives the loader's option for it."""

    def options(task):
        if request.param:
            textmix.cache_task(task, tmp_path / "cache")
            textmix.add_global_cache_dirs([tmp_path / "cache"])
        return {"use_cached": request.param}

    return options


@pytest.mark.parametrize("kind", ["json", "int64", "uint16"])
def test_a_column_of_any_integers_works_and_gets_one_eos(tmp_path, column, reading, kind):
    rows = [[11, 12, E], [21]]
    source = column(*({"input_ids": ids} for ids in rows))
    if kind != "json":
        ids = pa.array(rows, pa.list_(pa.type_for_alias(kind)))
        pq.write_table(pa.table({"input_ids": ids}), tmp_path / "a.parquet")
        source = textmix.ParquetDataSource({"train": tmp_path / "a.parquet"})
    task = Task("t", source, ENDED, [AS_TARGETS, MARK, preprocessors.append_eos])
    assert given(task, **reading(task)) == [[11, 12, E], [21, E]]


@pytest.mark.parametrize("step", EOS_STEPS)
def test_no_eos_step_gives_a_column_a_second_eos_before_the_mark(column, reading, step):
    steps = [AS_TARGETS, step] if step is preprocessors.append_eos_after_trim else [AS_TARGETS]
    steps = [MARK, *steps] if len(steps) > 1 else [*steps, step, MARK]
    task = Task("t", column({"input_ids": [11, 12, E]}), ENDED, steps)
    assert given(task, **reading(task)) == [[11, 12, E]]


@pytest.mark.parametrize("wrong", [99999, -100])
def test_an_id_outside_the_vocabulary_is_an_error_in_a_column_too(reading, wrong):
    source = textmix.InMemoryDataSource({"train": [{"targets": [11, wrong]}]})
    task = Task("t", source, PLAIN, [MARK])
    with pytest.raises(TextmixError, match=rf"Task 't'.* the id {wrong},.* 0 to 50256"):
        given(task, **reading(task))


def test_a_number_that_would_wrap_to_a_valid_id_is_an_error(column):
    with pytest.raises(TextmixError, match=r"a\.jsonl, line 1.*4294967301, which does not fit"):
        given(Task("t", column({"input_ids": [(1 << 32) + 5]}), PLAIN, [AS_TARGETS]))


@pytest.mark.parametrize("labels", [[-100, 12], [11, 12]])
def test_labels_given_as_a_loss_mask_are_an_error(column, labels):
    source = column({"input_ids": [11, 12], "labels": labels})
    task = Task("t", source, MASKED, [rekey(targets="input_ids", loss_mask="labels")])
    with pytest.raises(TextmixError, match=r"'loss_mask' holds labels.*pretokenized"):
        next(stored.loader(task, converter=LM))


def test_a_mask_of_another_type_is_cast(column):
    source = column({"input_ids": [11, 12], "completion_mask": [False, True]})
    task = Task("t", source, MASKED, [rekey(targets="input_ids", loss_mask="completion_mask")])
    assert given(task, "labels") == [[-100, 12]]


@pytest.mark.parametrize(
    "masks",
    [{"labels": [-100, 12, E]}, {"attention_mask": [1, 1, 0]}, {"assistant_masks": [0, 1, 1]}],
)
def test_masks_that_no_step_reads_are_an_error(column, reading, masks):
    task = Task("t", column({"input_ids": [11, 12, E], **masks}), PLAIN, [AS_TARGETS, MARK])
    with pytest.raises(TextmixError, match=rf"{next(iter(masks))}.*preprocessors\.pretokenized"):
        given(task, **reading(task))


def test_masks_may_go_unread_if_they_hide_only_padding_or_the_source_leaves_them_out(
    tmp_path, column
):
    source = column({"input_ids": [11, 12, 0], "labels": [11, 12, -100], "attention_mask": [1] * 3})
    assert given(Task("t", source, PLAIN, [AS_TARGETS])) == [[11, 12]]

    column({"input_ids": [11, 12], "labels": [-100, 12]})
    source = textmix.JsonlDataSource({"train": tmp_path / "a.jsonl"}, fields=["input_ids"])
    assert given(Task("t", source, PLAIN, [AS_TARGETS])) == [[11, 12]]


@pytest.mark.parametrize("steps", [[], *([step] for step in EOS_STEPS)])
@pytest.mark.parametrize(
    ("cut", "examples"),
    [({"length": 4}, [[5, 6, E, 7], [8]]), ({"eos_id": E}, [[5, 6, E], [7, 8]])],
)
def test_no_step_adds_eos_to_a_row_or_a_cut_document(flat, reading, caplog, steps, cut, examples):
    is_before_mark = preprocessors.append_eos_after_trim not in steps
    steps = [*steps, MARK] if is_before_mark else [MARK, *steps]
    task = Task("t", flat([5, 6, E, 7, 8], **cut), ENDED, steps)
    assert given(task, **reading(task)) == examples
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_trimmed_document_keeps_the_eos_that_it_had(flat, reading):
    source = flat([5, 6, 7, E, 8, E, 5, 6, 7, 8], eos_id=E)
    task = Task("t", source, ENDED, [MARK, preprocessors.append_eos_after_trim])
    assert given(task, length=3, **reading(task)) == [[5, 6, E], [8, E], [5, 6, 7]]


def test_what_a_step_makes_of_a_row_gets_its_eos(flat):
    first_two = preprocessors.map_python(lambda row: {"targets": row["targets"][:2]})
    task = Task("t", flat([5, 6, 7, 8], length=4), ENDED, [first_two, preprocessors.append_eos])
    assert given(task) == [[5, 6, E]]


ROWS = [[1, 2, 3, 4, 5], [6, 7, E, 8, 9], [E, 3, 2, 1, 0]]


@pytest.fixture(params=["length", "matrix", "megatron", "table"])
def stored_rows(request, tmp_path):
    np.save(tmp_path / "matrix.npy", ROWS)
    np.save(tmp_path / "length.npy", np.ravel(ROWS))
    write_megatron(tmp_path / "megatron", [[row] for row in ROWS])
    write_table(tmp_path / "table.parquet", [{"input_ids": row} for row in ROWS])
    (path,) = tmp_path.glob(f"{request.param}.[bnp]*")
    options = {"length": 5} if request.param == "length" else {}
    return textmix.add_token_task("rows", path, GPT2_IDS, **options)


def test_a_row_with_one_id_to_spare_fills_one_row(stored_rows, reading):
    options = {"batch_size": 3, **reading(stored_rows)}
    loader = stored.loader(stored_rows, 4, LM, **options)
    (batch,) = loader
    assert batch["decoder_input_tokens"].tolist() == [row[:-1] for row in ROWS]
    assert batch["decoder_target_tokens"].tolist() == [row[1:] for row in ROWS]
    assert loader.stats()["tasks"]["rows"]["tokens_cut"] == 0

    loader = stored.loader(stored_rows, 4, CAUSAL, **options)
    (batch,) = loader
    assert batch["input_ids"].tolist() == [row[:-1] for row in ROWS]
    assert loader.stats()["tasks"]["rows"]["tokens_cut"] == 3


def test_such_rows_resume_beside_documents_that_are_split(flat, column):
    rows = Task("rows", flat(np.arange(1, 203), length=5), PLAIN)
    documents = Task("documents", column({"targets": [300] * 5}, {"targets": [301] * 2}), PLAIN)
    mixture = textmix.Mixture("both", [rows, documents], 1)
    first, second = (stored.loader(mixture, 4, LM, shuffle=True) for _ in range(2))
    batches = [next(first) for _ in range(7)]
    second.set_state(first.get_state())
    batches += list(second)
    targets = np.concatenate(
        [b["decoder_target_tokens"][b["decoder_segment_ids"] > 0] for b in batches]
    )
    shifted = [number for number in range(1, 201) if number % 5 != 1]
    assert sorted(targets) == [*shifted, 201, 202, *[300] * 5, 301, 301]


@pytest.mark.parametrize("vocabulary", [GPT2_IDS, textmix.PassThroughVocabulary(50_257)])
def test_the_inputs_of_token_files_start_with_eos(flat, vocabulary):
    task = Task("t", flat([5, 6, E], eos_id=E), {"targets": textmix.Feature(vocabulary, False)})
    assert next(stored.loader(task, 3, LM))["decoder_input_tokens"].tolist() == [[E, 5, 6]]
    stated = textmix.LMFeatureConverter(bos_id=0)
    assert next(stored.loader(task, 3, stated))["decoder_input_tokens"].tolist() == [[0, 5, 6]]


def test_a_leading_separator_is_the_first_input(flat):
    task = Task("t", flat([E, 5, 6], bos_id=E), PLAIN)
    batch = next(stored.loader(task, 3, LM))
    assert batch["decoder_input_tokens"][0, :2].tolist() == [E, 5]
    assert batch["decoder_loss_weights"].tolist() == [[1, 1, 0]]
