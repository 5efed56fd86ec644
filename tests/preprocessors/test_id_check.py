"""The ids of token files are held to the task's vocabulary."""

import numpy as np
import pytest

import textmix
from tests.helpers import read
from tests.token_files import write_megatron
from textmix import TextmixError

FEATURES = {"targets": textmix.Feature(textmix.PassThroughVocabulary(50_257), add_eos=False)}


def first_batch(source, steps=()):
    task = textmix.Task("t", source, FEATURES, list(steps))
    with textmix.Loader(task, sequence_length={"targets": 16}, batch_size=2) as loader:
        return next(loader)


@pytest.mark.parametrize("wrong_id", [128_000, 50_257, -100])
@pytest.mark.parametrize("kind", ["npy", "megatron"])
def test_an_id_outside_the_vocabulary_is_an_error_that_names_the_file(tmp_path, kind, wrong_id):
    if kind == "npy":
        np.save(tmp_path / "ids.npy", np.array([[0, 50_256], [7, wrong_id]], np.int32))
        source = textmix.TokenArrayDataSource(tmp_path / "ids.npy")
    else:
        write_megatron(tmp_path / "ids", [[[0, 50_256]], [[7, wrong_id]]], 4, "<i4")
        source = textmix.MegatronDataSource(tmp_path / "ids")
    with pytest.raises(TextmixError, match=rf"(?s)(?=.*ids\.(npy|bin)).*the id {wrong_id},.*50256"):
        first_batch(source)


def test_uint16_read_as_int32_is_an_error(tmp_path):
    np.arange(5, 25, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    with pytest.raises(TextmixError, match=r"ids\.bin.*dtype"):
        first_batch(textmix.TokenArrayDataSource(tmp_path / "ids.bin", dtype="int32", length=5))


def test_a_step_may_mend_the_ids_first(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[5, -100, 6]], np.int32))
    mend = textmix.preprocessors.map_python(lambda row: {"targets": row["targets"].clip(0)})
    task = textmix.Task("t", textmix.TokenArrayDataSource(tmp_path / "ids.npy"), FEATURES, [mend])
    assert read(textmix.get_dataset(task)) == [{"targets": [5, 0, 6]}]
