"""A released run that gave wrong data goes on with the right data, loses none, and says so."""

import json
import shutil

import pytest

import textmix
from tests.released.format3 import corrected, wrong_caches
from tests.released.format3.corrected import COUNT, tokens_of
from tests.stored import E

SAVED = json.loads(corrected.STATES.read_bytes())


def restored(name, *arguments):
    """Returns the rows that the release gave, and a loader that goes on from there."""
    loader = getattr(corrected, name)(*arguments)
    loader.set_state(SAVED[name]["state"])
    return SAVED[name]["tokens"], loader


@pytest.mark.parametrize(
    ("name", "logged", "eos_count"),
    [
        ("false_eos_in_rows", "a stored row no longer gets an EOS", 0),
        ("rows_with_a_spare_token", "one token to spare", 0),
        ("second_eos", "no second EOS", 1),
        ("llmc_header", "header is no longer read as ids", 1),
    ],
)
def test_stored_ids_are_corrected_and_no_example_is_lost(tmp_path, caplog, name, logged, eos_count):
    before, loader = restored(name, tmp_path)
    assert logged in caplog.text
    after = [token for batch in loader for token in tokens_of(batch)]

    firsts = [token for token in after if 100 <= token < 100 + COUNT]
    earlier_firsts = [token for row in before for token in row if 100 <= token < 100 + COUNT]
    assert {*earlier_firsts, *firsts} == set(range(100, 100 + COUNT))
    assert len(set(firsts)) == len(firsts)
    assert after.count(E) == eos_count * len(firsts)


def test_equal_pairs_are_dropped_and_no_other_pair_is_lost(tmp_path, caplog):
    before, loader = restored("equal_pairs", tmp_path)
    assert "some examples come again" in caplog.text
    after = [tokens_of(batch)[0] - 3 for batch in loader]
    assert ord("!") not in after
    assert {*after, *(row[0] - 3 for row in before)} == {ord("!"), *range(40, 40 + COUNT)}


def test_a_restored_run_keeps_the_first_input_of_token_files(tmp_path):
    _, loader = restored("false_eos_in_rows", tmp_path)
    assert next(loader)["decoder_input_tokens"][0, 0] == 0
    fresh = corrected.false_eos_in_rows(tmp_path)
    assert next(fresh)["decoder_input_tokens"][0, 0] == E
    fresh.set_state(loader.get_state())
    assert next(fresh)["decoder_input_tokens"][0, 0] == 0


def test_a_restored_run_gets_no_bos_that_it_did_not_have(tmp_path, hub_file):
    before, loader = restored("texts_without_bos", tmp_path, hub_file)
    assert tokens_of(next(loader)) == before[0]
    fresh = corrected.texts_without_bos(tmp_path, hub_file)
    assert tokens_of(next(fresh)) == [3, *before[0][:-1]]
    fresh.set_state(loader.get_state())
    assert tokens_of(next(fresh)) == before[0]


def test_token_files_that_join_a_run_leave_its_first_input(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    (tmp_path / "a.bin").write_bytes(bytes([5, 0, 1, 0]))
    vocabulary = textmix.ByteVocabulary()
    text = textmix.add_text_task("text", tmp_path / "a.txt", vocabulary)
    ids = textmix.add_token_task("ids", tmp_path / "a.bin", vocabulary, dtype="uint16")

    def loader(*tasks):
        options = {"feature_converter": textmix.LMFeatureConverter(), "batch_size": 1}
        return textmix.Loader(textmix.Mixture("all", tasks, 1), sequence_length=4, **options)

    first = loader(text)
    assert next(first)["decoder_input_tokens"][0, 0] == 0
    second = loader(text, ids)
    second.set_state(first.get_state(), allow_changes=True)
    assert next(second)["decoder_input_tokens"][0, 0] == 0


@pytest.fixture
def released_caches(tmp_path):
    shutil.unpack_archive(wrong_caches.ARCHIVE, tmp_path, filter="data")
    textmix.set_global_cache_dirs([tmp_path])
    return tmp_path


def first_example(task, use_cached):
    options = {"sequence_length": dict.fromkeys(task.output_features, 64), "use_cached": use_cached}
    (example, *others) = textmix.get_dataset(task, **options).as_numpy_iterator()
    return {key: example[key].tolist() for key in task.output_features}, len(others)


@pytest.mark.parametrize("task", wrong_caches.wrong(), ids=lambda task: task.name)
def test_a_released_cache_of_wrong_examples_is_stale_and_is_built_again(released_caches, task):
    with pytest.raises(textmix.TextmixError, match="stale: its steps give other examples"):
        first_example(task, use_cached=True)
    textmix.cache_task(task, released_caches)
    assert first_example(task, use_cached=True) == first_example(task, use_cached=False)


@pytest.mark.parametrize("task", wrong_caches.right(), ids=lambda task: task.name)
def test_a_released_cache_of_the_same_steps_and_right_examples_is_fresh(released_caches, task):
    assert first_example(task, use_cached=True) == first_example(task, use_cached=False)
