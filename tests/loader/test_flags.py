import sys

import numpy as np
import pytest
from absl import flags

import textmix
from tests.helpers import token_task
from textmix.cli.options import COMMANDS

TASKS = """
import textmix
from textmix import preprocessors

feature = textmix.Feature(textmix.ByteVocabulary())
source = textmix.InMemoryDataSource(
    {"train": [{"inputs": "q" * n, "targets": "abcdef"[:n]} for n in range(1, 7)]}
)
steps = [preprocessors.tokenize, textmix.CacheDatasetPlaceholder(), preprocessors.append_eos]
textmix.TaskRegistry.add("pairs", source, {"inputs": feature, "targets": feature}, steps)
textmix.TaskRegistry.add("plain", source, {"targets": feature}, steps)
"""


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    (tmp_path / "flagged_tasks.py").write_text(TASKS)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def parse(*words, **defaults):
        values = flags.FlagValues()
        textmix.define_flags(values, **defaults)
        values(["binary", f"--module_import={tmp_path / 'flagged_tasks.py'}", *words])
        return values

    yield parse
    sys.modules.pop("flagged_tasks", None)


def test_flags_exist_only_once_defined_and_show_in_the_binarys_help(python):
    binary = (
        "import textmix; from absl import app, flags; define = textmix.define_flags;"
        "assert not {'module_import', 'mixture_or_task', 'seed'} & set(flags.FLAGS);"
        "define(sequence_length={'targets': 8}); app.run(print)"
    )
    shown = python("-c", binary, "--help", check=False).stdout
    assert "--mixture_or_task" in shown and "targets=8" in shown


def test_flags_give_the_batches_of_the_same_arguments(parsed):
    words = ["--mixture_or_task=pairs", "--sequence_length=inputs=8,targets=9", "--seed=3"]
    values = parsed(*words, batch_size=2)
    dataset = textmix.dataset_from_flags(values)
    options = {"sequence_length": {"inputs": 8, "targets": 9}, "batch_size": 2, "seed": 3}
    options |= {"feature_converter": textmix.EncDecFeatureConverter(), "shuffle": True}
    expected = textmix.get_dataset("pairs", num_epochs=None, **options)
    np.testing.assert_equal(*(list(d.take(5).as_numpy_iterator()) for d in (dataset, expected)))
    with textmix.loader_from_flags(values) as found, textmix.Loader("pairs", **options) as loader:
        np.testing.assert_equal(next(found), next(loader))
        assert found.get_state() == loader.get_state()


def test_an_override_beats_a_flag_which_beats_a_default(parsed):
    values = parsed("--batch_size=4", mixture_or_task="plain", batch_size=2)
    lengths = {"sequence_length": {"targets": 8}}
    for overrides, rows in [
        ({}, 4),
        ({"batch_size": 6}, 6),
        ({"shard_info": textmix.ShardInfo(0, 4)}, 1),
    ]:
        with textmix.loader_from_flags(values, **lengths, **overrides) as loader:
            assert next(loader)["decoder_target_tokens"].shape == (rows, 8)


def test_default_lengths_suit_a_task_with_fewer_features(parsed):
    words = ["--mixture_or_task=plain", "--noshuffle", "--nopack"]
    dataset = textmix.dataset_from_flags(parsed(*words, sequence_length="inputs=4,targets=3"))
    assert next(dataset.as_numpy_iterator())["decoder_target_tokens"].tolist() == [100, 1, 0]


def test_flags_name_a_cache(parsed, tmp_path):
    words = ["--mixture_or_task=plain", "--feature_converter=none", "--num_epochs=1"]
    textmix.dataset_from_flags(parsed(*words))
    with pytest.raises(textmix.TextmixError, match="has no cache"):
        textmix.dataset_from_flags(parsed(*words, "--use_cached"))
    textmix.cache_task("plain", tmp_path / "cache")
    values = parsed(*words, "--use_cached", f"--tasks_additional_cache_dirs={tmp_path}/cache")
    assert sorted(len(e["targets"]) for e in textmix.dataset_from_flags(values)) == [*range(2, 8)]


def test_a_binary_keeps_its_own_flag_of_the_same_name():
    values = flags.FlagValues()
    flags.DEFINE_string("split", "70/30", "The binary's own.", flag_values=values)
    with pytest.raises(textmix.TextmixError, match=r"\['split'\] are defined already"):
        textmix.define_flags(values)
    textmix.define_flags(values, without=["split", "sequence_length"], feature_converter="none")
    values(["binary"])
    source = textmix.InMemoryDataSource({"train": [{"targets": "a"}]})
    features = {"targets": textmix.Feature(textmix.ByteVocabulary(), add_eos=False)}
    task = textmix.Task("own", source, features, [textmix.preprocessors.tokenize])
    dataset = textmix.dataset_from_flags(values, mixture_or_task=task)
    assert next(dataset.as_numpy_iterator())["targets"].tolist() == [100]


@pytest.mark.parametrize(
    "words, message",
    [
        ([], "--mixture_or_task=NAME. The registered names are: pairs, plain"),
        (["--mixture_or_task=pair"], "Did you mean 'pairs'"),
        (["--mixture_or_task=pairs"], "--sequence_length=inputs=512,targets=512"),
        (["--mixture_or_task=plain", "--sequence_length=targets=8"], "Pass --batch_size"),
        (["--mixture_or_task=pairs", "--sequence_length=8", "--batch_size=1"], "'inputs'"),
        (["--mixture_or_task=plain", "--sequence_length=target=8", "--batch_size=1"], "'targets'"),
        (["--module_import=no_such_module"], "Cannot find the module"),
        (
            ["--mixture_or_task=plain", "--nopack", "--feature_converter=none", "--batch_size=1"],
            "Drop --nopack",
        ),
    ],
)
def test_a_mistake_names_its_remedy(parsed, words, message):
    with pytest.raises(textmix.TextmixError, match=message):
        textmix.loader_from_flags(parsed(*words))


def test_bad_definitions_and_values_are_refused_at_once(parsed):
    with pytest.raises(flags.IllegalFlagValueError, match="inputs=512,targets=114"):
        parsed("--sequence_length=inputs:512")
    with pytest.raises(textmix.TextmixError, match="Did you mean 'batch_size'"):
        parsed(batchsize=2)
    with pytest.raises(textmix.TextmixError, match="left out"):
        parsed(without=["seed"], seed=1)
    with pytest.raises(textmix.TextmixError, match="define_flags"):
        textmix.dataset_from_flags(flags.FlagValues())


def test_packing_and_bos_flags_reach_the_converter(parsed):
    words = ["--mixture_or_task=plain", "--sequence_length=4", "--batch_size=2"]
    values = parsed(*words, "--noshuffle", "--packing=concat", "--bos_id=99")
    batch = next(textmix.loader_from_flags(values))
    assert batch["decoder_input_tokens"].tolist() == [[99, 100, 99, 100], [101, 99, 100, 101]]
    values = parsed(*words, "--noshuffle", "--overflow=error", "--feature_converter=causal_lm")
    with pytest.raises(textmix.TextmixError, match="a row holds 4"):
        next(textmix.loader_from_flags(values))


def test_a_binary_with_a_packing_flag_of_its_own_leaves_ours_out():
    values = flags.FlagValues()
    flags.DEFINE_bool("packing", True, "The binary's.", flag_values=values)
    with pytest.raises(textmix.TextmixError, match=r"without=\['packing'\]"):
        textmix.define_flags(values)
    textmix.define_flags(values, without=["packing"], sequence_length={"targets": 4}, batch_size=1)
    values(["binary", "--nopacking"])
    task = token_task("own", [[5, 6]])
    batch = next(textmix.loader_from_flags(values, mixture_or_task=task))
    assert values.packing is False
    assert batch["decoder_target_tokens"].tolist() == [[5, 6, 5, 6]]


def test_the_command_lists_the_shared_flags_and_leaves_the_librarys_choices_unstated(python):
    shown = python("-m", "textmix", "show", "--help").stdout
    for name in ("module_import", "sequence_length", "overflow", "bos_id", "examples"):
        assert f"--{name}" in shown

    ours = flags.FlagValues()
    textmix.define_flags(ours)
    commands = flags.FlagValues()
    for define in COMMANDS["show"].definers:
        define(commands)
    for values in (ours, commands):
        assert [values[name].default for name in ("packing", "overflow", "bos_id")] == [None] * 3
