import json
import sys
import textwrap

import numpy as np
import pytest
import tensorflow as tf

import textmix
from tests.helpers import read
from textmix.cli.main import main

MODULE = """
import textmix
from textmix import preprocessors

for name in ("en", "de"):
    textmix.TaskRegistry.add(
        name,
        textmix.TextLineDataSource({"train": f"{name}.txt"}),
        {"targets": textmix.Feature(textmix.ByteVocabulary())},
        [
            preprocessors.template(targets="{text}"),
            preprocessors.tokenize,
            textmix.CacheDatasetPlaceholder(),
            preprocessors.append_eos_after_trim,
        ],
    )
textmix.MixtureRegistry.add("both", ["en", "de"], 1)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, as if the process were new, and returns what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_tasks.py").write_text(MODULE)
    (tmp_path / "en.txt").write_text("one \x1b[31mred\ntwo\nthree\n")
    (tmp_path / "de.txt").write_text("eins\nzwei\n")

    def command(name, *flags, status=0):
        sys.modules.pop("my_tasks", None)
        textmix.TaskRegistry.reset()
        textmix.MixtureRegistry.reset()
        textmix.set_global_cache_dirs([])
        modules = [] if name == "verify" else ["--module_import=my_tasks"]
        found = main([name, *modules, *flags])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.out + printed.err

    return command


def test_help_answers_without_tensorflow(python):
    script = """
        import sys
        from textmix.cli.main import main
        main(["--help"]), main(["cache", "--help"])
        assert "tensorflow" not in sys.modules
    """
    printed = python("-c", textwrap.dedent(script)).stdout
    assert "train-vocab" in printed and "--output_cache_dir" in printed


@pytest.mark.slow
def test_the_demo_runs_quietly_outside_the_checkout(python, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    done = python("-m", "textmix", "demo")
    for part in ("demo_topics", "segment 1", "decoder_target_tokens", "Padding:", "Speed:"):
        assert part in done.stdout
    assert done.stderr == ""


def test_list_names_tasks_and_mixtures(run):
    printed = run("list")
    assert "en: targets from TextLineDataSource" in printed and "both: de, en" in printed


def test_show_decodes_examples_and_a_row_and_escapes_them(run):
    printed = run("show", "--tasks=en", "--sequence_length=20")
    assert "targets (4 tokens): two<eos>" in printed and "segment 2" in printed
    assert "\x1b" not in printed and r"\x1b[31mred" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks=bot"], "Did you mean 'both'"),
        (["--split=trian"], "Did you mean 'train'"),
        (["--taks=en"], "Did you mean 'tasks'"),
        (["--sequence_length=inputs:512"], "inputs=512,targets=114"),
        (["--module_import=nowhere"], "Cannot find the module 'nowhere'"),
        (["--use_cached"], "has no cache"),
        (["--module_import=broken.py"], "broken.py, line 1: NameError"),
    ],
)
def test_a_mistake_gets_a_short_message(run, tmp_path, flags, message):
    (tmp_path / "broken.py").write_text("oops")
    printed = run("show", *flags, status=1)
    assert message in printed and "Traceback" not in printed


def test_bad_data_gets_a_short_message(run, tmp_path):
    (tmp_path / "en.txt").write_bytes(b"fine\n\xff\n")
    printed = run("show", "--tasks=en", status=1)
    assert "en.txt, line 2" in printed and "Traceback" not in printed


def test_cache_follows_seqios_flags(run):
    printed = run("cache", "--output_cache_dir=a", "--tasks=.*", "--excluded_tasks=de")
    assert "en: cached in" in printed and "de:" not in printed
    elsewhere = ["--output_cache_dir=b", "--tasks=both", "--tasks_additional_cache_dirs=a"]
    assert "en: already cached in a/en" in run("cache", *elsewhere)
    assert "en: cached in" in run("cache", *elsewhere, "--ignore_other_caches")
    assert "shards 2" in run("cache", *elsewhere, "--overwrite", "--min_shards=2")
    assert "No task matches 'fr'" in run("cache", "--output_cache_dir=a", "--tasks=fr", status=1)


def test_cache_says_what_it_built_reused_and_pruned(run, tmp_path):
    assert "Check --module_import" in run("cache", "--output_cache_dir=c", "--prune", status=1)
    assert "count from 0" in run("cache", "--output_cache_dir=c", "--job=2/2", status=1)
    assert "other tasks have 1 job" in run("cache", "--output_cache_dir=c", "--job=1/2")
    printed = run("cache", "--output_cache_dir=c")
    assert "Built 1 job" in printed and "reused 1 job" in printed and "as version 1-" in printed
    run("cache", "--output_cache_dir=c", "--tasks=en", "--overwrite", "--min_shards=2")
    printed = run("cache", "--output_cache_dir=c", "--prune")
    assert "en: removed 1 earlier version," in printed and "de: removed 0" in printed
    assert len(list(tmp_path.glob("c/en/*.arrow"))) == 4


def test_verify_finds_a_flipped_bit(run, tmp_path):
    run("cache", "--output_cache_dir=cache")
    assert run("verify", "--cache_dir=cache").count("are whole") == 2
    (shard,) = set(tmp_path.glob("cache/en/*.arrow")) - set(tmp_path.glob("cache/en/*.tokens.*"))
    shard.write_bytes(shard.read_bytes().replace(b"three", b"thref"))
    printed = run("verify", "--cache_dir=cache", status=1)
    assert f"{shard.name} fails its checksum" in printed and "de: all 1 shards" in printed


def test_exported_rows_are_read_back_by_the_records_processor(run, tmp_path):
    flags = ["--sequence_length=targets=16", "--output_dir=rows", "--num_shards=2"]
    run("export", *flags)
    described = json.loads((tmp_path / "rows/export.json").read_text())["features"]

    class Rows(textmix.batching.TfRecordsProcessor):
        def map_fn(self, record):
            shapes = {
                key: tf.io.FixedLenFeature(f["shape"], tf.int64) for key, f in described.items()
            }
            return tf.io.parse_example(record, shapes)

    found = read(Rows(tmp_path / "rows", 1).create_tf_dataset(is_training=False))
    wanted = textmix.get_dataset(
        "both", sequence_length={"targets": 16}, batch_size=1, shuffle=True
    )
    assert sorted(found, key=lambda x: x["targets"]) == sorted(
        read(wanted), key=lambda x: x["targets"]
    )
    assert "Use an empty folder" in run("export", *flags, status=1)


def test_train_vocab_needs_no_vocabulary_yet(run, tmp_path):
    module = MODULE.replace("ByteVocabulary()", 'SentencePieceVocabulary("v.model")')
    (tmp_path / "my_tasks.py").write_text(module)
    words = np.random.default_rng(0).choice(["cat", "dog", "bird", "fish"], (200, 5))
    (tmp_path / "en.txt").write_text("\n".join(map(" ".join, words)))
    run("train-vocab", "--output=v.model", "--vocab_size=28", "--model_type=bpe")
    assert textmix.SentencePieceVocabulary("v.model").vocab_size == 28
    assert "eins<eos>" in run("show", "--tasks=de")


def test_inspect_and_show_use_the_packing_and_converter_of_the_run(run):
    given = ["--tasks=en", "--sequence_length=targets=4"]
    cut, whole = (
        json.loads(run("inspect", *given, "--json", *more))
        for more in (["--overflow=truncate"], ["--packing=concat"])
    )
    assert cut["tasks"][0]["tokens_cut"] > 0 == whole["tasks"][0]["tokens_cut"]
    assert "loss on 3 of 4 tokens" in run("show", *given, "--feature_converter=causal_lm")
