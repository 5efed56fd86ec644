import importlib
import sys
import types

import pytest
import tensorflow as tf

import textmix
import textmix.seqio as seqio
from benchmarks import parity
from tests.helpers import read

MODULES = [name for name in seqio.__all__ if isinstance(getattr(seqio, name), types.ModuleType)]


@pytest.fixture(autouse=True)
def no_alias_stays():
    yield
    for name in [name for name in sys.modules if name.split(".")[0] == "seqio"]:
        del sys.modules[name]


def test_every_shared_name_is_textmixs_own_object():
    assert len(MODULES) == 11
    for module in [seqio, *(getattr(seqio, name) for name in MODULES)]:
        for name in set(module.__all__) & set(textmix.__all__) - {"get_dataset", *MODULES}:
            assert getattr(module, name) is getattr(textmix, name)


def test_install_makes_every_form_of_import_work():
    seqio.install()
    seqio.install()
    names = {}
    exec("import seqio.utils\nfrom seqio import Task\nfrom seqio.utils import Feature", names)
    assert (names["seqio"], names["Task"], names["Feature"]) == (
        seqio,
        textmix.Task,
        textmix.Feature,
    )
    for name in MODULES:
        assert importlib.import_module(f"seqio.{name}") is getattr(seqio, name)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("seqio.beam_utils")


def test_install_refuses_to_replace_a_seqio_that_is_in_use():
    sys.modules["seqio"] = types.ModuleType("seqio")
    with pytest.raises(textmix.TextmixError, match="already imported"):
        seqio.install()


def test_get_dataset_takes_seqios_arguments_and_drops_a_short_batch():
    seqio.TaskRegistry.add(
        "letters",
        seqio.FunctionDataSource(
            lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(
                {"targets": ["aa", "b", "c"]}
            ),
            ["test"],
        ),
        {"targets": seqio.Feature(seqio.ByteVocabulary())},
        [seqio.preprocessors.tokenize_and_append_eos],
    )
    arguments = ("letters", {"targets": 2}, seqio.LMFeatureConverter(pack=False), "test")
    (batch,) = read(seqio.get_dataset(*arguments, batch_size=2))
    assert batch["decoder_target_tokens"] == [[100, 100], [101, 1]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 2"):
        read(seqio.get_dataset(*arguments, trim_output_features=False))


@pytest.mark.parametrize("make", [tf.constant, tf.ragged.constant])
def test_each_row_of_a_nested_feature_is_trimmed_and_ended(make):
    dataset = tf.data.Dataset.from_tensors({"x": make([[2, 3, 4], [5, 6, 7], [8, 9, 9]])})
    features = {"x": seqio.Feature(seqio.ByteVocabulary(), rank=2)}
    ended = seqio.preprocessors.append_eos_after_trim(dataset, features, {"x": 3})
    assert [e["x"].numpy().tolist() for e in ended] == [[[2, 3, 1], [5, 6, 1], [8, 9, 1]]]


def test_non_padding_position_goes_by_value():
    assert seqio.non_padding_position(tf.constant([3, 0, 9]), pad_id=9).numpy().tolist() == [
        1,
        1,
        0,
    ]


def test_the_parity_command_finds_a_changed_value_and_a_missing_row():
    rows = [{"a": "1", "b": "2"}]
    assert parity.first_difference(rows, [{"b": "2", "a": "1"}]) is None
    assert parity.first_difference(rows, [{"a": "1", "b": "3"}]).startswith("at [0]['b']")
    assert parity.first_difference(rows, rows * 2).startswith("at [1]")


def test_importing_the_gathered_names_loads_no_tensorflow(python):
    script = "import sys, textmix.metrics, textmix.seqio as seqio\n"
    script += "seqio.install(), seqio.Task, seqio.preprocessors.tokenize\n"
    assert python("-c", script + "print('tensorflow' in sys.modules)").stdout == "False\n"
