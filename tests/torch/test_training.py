"""Batches that reach PyTorch and transformers, and the scripts that show how."""

import json
import textwrap

import pytest
import torch
import transformers

import textmix.torch
from tests.test_docs import ROOT, samples
from textmix import preprocessors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS, CHECKPOINTED, TRAINER, OLMO_CORE, *_ = samples(ROOT / "docs/frameworks.md")


@pytest.fixture
def chats(tmp_path, hub_file):
    hub_file(SMOL, "model.safetensors")
    turns = [
        [("user", f"Count to {n}."), ("assistant", " ".join(map(str, range(n))))]
        for n in range(1, 6)
    ]
    records = [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def loader_of(path, length, batch_size, pack=True):
    features = {"targets": textmix.Feature(textmix.HuggingFaceVocabulary(SMOL), add_eos=False)}
    features["loss_mask"] = textmix.ContinuousFeature(aligned_with="targets")
    steps = [preprocessors.chat]
    return textmix.Loader(
        textmix.Task("chats", textmix.JsonlDataSource({"train": path}), features, steps),
        sequence_length={"targets": length},
        feature_converter=textmix.CausalLMFeatureConverter(pack),
        batch_size=batch_size,
        num_epochs=1,
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_loss_of_a_packed_batch_is_that_of_its_examples_alone(chats, attention):
    options = {"dtype": torch.float32, "attn_implementation": attention}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, **options)

    @torch.no_grad()
    def summed(**inputs):
        return float(model(**inputs).loss * (inputs["labels"][:, 1:] >= 0).sum())

    (packed,) = textmix.torch.Dataset(loader_of(chats, 160, 2))
    assert packed["segment_ids"].max() == 3 and not packed["segment_ids"].all()
    alone = 0.0
    for row in textmix.torch.Dataset(loader_of(chats, 64, 1, pack=False)):
        size = int(row["segment_ids"].count_nonzero())
        alone += summed(input_ids=row["input_ids"][:, :size], labels=row["labels"][:, :size])
    assert summed(**textmix.torch.model_inputs(packed)) == pytest.approx(alone, rel=1e-4)


@pytest.fixture
def run_with_checks(python, tmp_path):
    def run(script, checks=""):
        (tmp_path / "my_tasks.py").write_text(TASKS)
        (tmp_path / "script.py").write_text(script + textwrap.dedent(checks))
        return python("script.py").stdout

    return run


def test_a_distributed_checkpoint_resumes_exactly(run_with_checks):
    checks = """
        import torch
        torch.testing.assert_close(before + after, list(itertools.islice(make_dataset(), 10)))
        print(after[0]["decoder_target_tokens"].size())
    """
    assert run_with_checks(CHECKPOINTED, checks) == "torch.Size([8, 32])\n"


def test_a_trainer_resumes_exactly(run_with_checks):
    checks = """
        unbroken = train("other", 6)
        torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
        print("equal")
    """
    assert run_with_checks(TRAINER, checks).endswith("equal\n")


@pytest.mark.slow
def test_olmo_core_trains_and_a_new_trainer_finds_its_position(run_with_checks):
    pytest.importorskip("olmo_core")
    again = OLMO_CORE.replace("Duration.steps(5)", "Duration.steps(6)")
    checks = "print(loader.step, loader.restore_count)"
    assert run_with_checks(OLMO_CORE + again, checks).endswith("6 1\n")


def test_the_chat_tutorial_runs_without_tensorflow(chats, run_with_checks):
    script = "\n".join(samples(ROOT / "docs/tutorials/chat.md"))
    printed = run_with_checks(script, "import sys; print('tensorflow' in sys.modules)")
    assert printed.startswith("Arr! That be") and printed.endswith("False\n")


@pytest.mark.slow
def test_the_example_binary_resumes_exactly(chats, python, tmp_path):
    """A model of two of SmolLM2's layers keeps the checkpoints small."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=2)
    for part in (model, transformers.AutoTokenizer.from_pretrained(SMOL)):
        part.save_pretrained(tmp_path / "small")

    def losses(workdir, steps):
        flags = [f"--chats={chats}", "--model=small", "--sequence_length=targets=64"]
        done = python(
            ROOT / "examples/finetune.py", *flags, f"--workdir={workdir}", f"--steps={steps}"
        )
        return [line for line in done.stdout.splitlines() if line.startswith("Step")]

    unbroken = losses("a", 4)
    assert losses("b", 2) + losses("b", 4) == unbroken
    assert float(unbroken[-1].split()[-1]) < float(unbroken[0].split()[-1])
