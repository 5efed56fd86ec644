"""What a run finds out about its files at its first batch, or at its end."""

import numpy as np
import pytest

import textmix
from tests import stored
from tests.chats import BYTES
from tests.stored import given
from textmix import TextmixError, add_text_task, add_token_task


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("fw_0", "fw_1", "fw_val_0"):
        (tmp_path / f"{name}.txt").write_text("a\nb\n")
        np.save(f"{name}.npy", np.array([5, 1, 6, 1], np.uint16))


@pytest.mark.parametrize(("add", "ending"), [(add_text_task, "txt"), (add_token_task, "npy")])
@pytest.mark.parametrize("name", ["validation", "dev", "Test", "eval_small"])
def test_a_held_out_file_that_train_matches_too_is_an_error(add, ending, name):
    task = add("fw", {"train": f"fw_*.{ending}", name: f"fw_val_*.{ending}"}, BYTES)
    loader = stored.loader(textmix.Mixture("all", [task], 1))
    with pytest.raises(TextmixError, match=rf"Task 'fw'.*{name}.*fw_val_0\.{ending}.*Narrow"):
        next(loader)


def test_a_cache_and_a_dataset_refuse_such_splits_too():
    task = add_text_task("fw", {"train": "fw_*.txt", "validation": "fw_val_*.txt"}, BYTES)
    with pytest.raises(TextmixError, match="share 1 file"):
        textmix.cache_task(task, "cache")
    dataset = textmix.get_dataset(task)
    with pytest.raises(Exception, match="share 1 file"):
        next(iter(dataset))


def test_a_run_that_is_restored_at_a_later_step_goes_on():
    first = stored.loader(add_text_task("fw", "fw_*.txt", BYTES))
    next(first)
    textmix.TaskRegistry.remove("fw")
    splits = {"train": "fw_*.txt", "validation": "fw_val_*.txt"}
    second = stored.loader(add_text_task("fw", splits, BYTES))
    second.set_state(first.get_state())
    assert len(list(second)) == 5


@pytest.mark.parametrize(
    ("others", "is_logged"),
    [
        ({"validation": "fw_*.txt"}, True),
        ({"train_validation": "fw_0.txt"}, True),
        ({"validation": "missing/*.txt"}, False),
    ],
)
def test_other_overlaps_are_logged_and_a_missing_split_is_no_error(caplog, others, is_logged):
    assert len(given(add_text_task("fw", {"train": "fw_*.txt", **others}, BYTES))) == 6
    assert ("'train' and" in caplog.text) == is_logged


def test_a_holdout_shares_its_files_by_design(caplog):
    source = textmix.TextLineDataSource({"train": "fw_*.txt"}).with_holdout(validation=0.5)
    task = add_text_task("fw", source, BYTES)
    assert len(given(task) + given(task, split="validation")) == 6
    assert "share" not in caplog.text


def test_a_type_that_is_too_narrow_for_the_vocabulary_is_an_error():
    np.array([5, 2], np.uint16).tofile("a.bin")
    vocabulary = textmix.PassThroughVocabulary(250_002, eos_id=2)
    loader = stored.loader(add_token_task("wrapped", "a.bin", vocabulary, dtype="uint16"))
    with pytest.raises(TextmixError, match=r"'wrapped'.*a\.bin.*uint16.*250002.*\(65536, eos"):
        next(loader)
    vocabulary = textmix.PassThroughVocabulary(65536, eos_id=2)
    assert given(add_token_task("small", "a.bin", vocabulary, dtype="uint16")) == [[5, 2]]


@pytest.mark.parametrize(("name", "text"), [("a.txt", ""), ("a.csv", "id,text\n")])
def test_a_finite_run_over_no_record_is_warned_of(tmp_path, caplog, name, text):
    (tmp_path / name).write_text(text)
    task = add_text_task("empty", name, BYTES)
    assert given(task) == []
    assert "Task 'empty', split 'train': it has no examples" in caplog.text
    caplog.clear()
    assert list(textmix.get_dataset(task)) == []
    assert "it has no examples" in caplog.text


def test_a_host_that_gets_none_of_few_examples_is_not_warned(caplog):
    task = add_text_task("few", "fw_0.txt", BYTES)
    for host in range(4):
        given(task, batch_size=4, shard_info=textmix.ShardInfo(host, 4))
    assert "no examples" not in caplog.text


def test_a_number_is_the_length_of_the_one_token_feature(tmp_path):
    path = stored.write_table(tmp_path / "a.jsonl", [{"prompt": "a", "output": "b"}])
    task = textmix.add_chat_task("chat", path, BYTES)
    loader = textmix.Loader(task, sequence_length=32, batch_size=1)
    assert next(loader)["loss_mask"].shape == (1, 32)
    assert loader.sequence_length == {"targets": 32}
    loader.set_shape(sequence_length=np.int64(64))
    assert next(loader)["targets"].shape == (1, 64)

    mixture = textmix.Mixture("all", [task], 1)
    dataset = textmix.get_dataset(mixture, sequence_length=24, batch_size=2)
    assert dataset.element_spec["targets"].shape == (2, 24)


@pytest.mark.parametrize("length", [0, True, 8.0, "8"])
def test_a_length_that_is_no_count_is_an_error(length):
    with pytest.raises(TextmixError, match="sequence_length must be"):
        textmix.Loader(add_text_task("fw", "*.txt", BYTES), sequence_length=length, batch_size=1)


def test_a_number_is_an_error_for_several_token_features():
    features = dict.fromkeys(["inputs", "targets"], textmix.Feature(BYTES))
    task = textmix.Task("two", textmix.InMemoryDataSource({"train": []}), features)
    with pytest.raises(TextmixError, match=r"\{'inputs': 8, 'targets': 8\}"):
        textmix.Loader(task, sequence_length=8, batch_size=1)
