"""The loss of each task. tests/torch holds it to a real model's."""

import math

import numpy as np
import pytest

import textmix
from textmix import LossMeter, ShardInfo, TextmixError, preprocessors

TEXTS = {
    "german": [f"Grüße aus Köln, zum {number}. Mal" for number in range(12)],
    "sums": [f"{number} + {number} = {2 * number}" for number in range(31)],
}


def make_loader(vocabulary=None, converter=None, prompts=False, **options):
    feature = textmix.Feature(vocabulary or textmix.ByteVocabulary())
    keys = ["inputs", "targets"] if prompts else ["targets"]
    tasks = []
    for name, texts in TEXTS.items():
        records = [{"inputs": "Say:", "targets": text} for text in texts]
        source = textmix.InMemoryDataSource({"train": records})
        steps = [preprocessors.tokenize_and_append_eos]
        tasks.append(textmix.Task(name, source, dict.fromkeys(keys, feature), steps))
    return textmix.Loader(
        textmix.Mixture("both", tasks, default_rate=1),
        sequence_length=dict.fromkeys(keys, 64),
        feature_converter=converter or textmix.LMFeatureConverter(),
        **{"batch_size": 4, "num_epochs": 1, "task_ids": True} | options,
    )


def loss_of(token_ids):
    """Stands in for a model. A position with no label gets NaN, which must not be counted."""
    return np.where(np.asarray(token_ids) > 0, np.asarray(token_ids) % 7 + 0.5, np.nan)


def filled_meter(loader, labels="decoder_target_tokens"):
    meter = LossMeter(loader)
    for batch in loader:
        meter.add(batch, loss_of(batch[labels]))
    return meter


def expected(vocabulary, task, added_bytes=0):
    """Counts from the texts alone."""
    texts = TEXTS[task]
    losses = loss_of(
        [each for text in texts for each in [*vocabulary.encode(text), vocabulary.eos_id]]
    )
    byte_count = sum(len(text.encode()) + added_bytes for text in texts)
    bits_per_byte = losses.sum() / math.log(2) / byte_count
    return {"loss": losses.mean(), "tokens": len(losses), "bits_per_byte": bits_per_byte}


@pytest.mark.parametrize("kind", ["bytes", "byte-level BPE", "SentencePiece"])
def test_losses_and_bits_per_byte_are_those_counted_from_the_texts(kind, hub_file):
    vocabulary = textmix.ByteVocabulary()
    if kind == "byte-level BPE":
        path = hub_file("openai-community/gpt2", "tokenizer.json")
        vocabulary = textmix.HuggingFaceVocabulary(path, eos_token="<|endoftext|>")
    if kind == "SentencePiece":  # It puts a space before each text.
        vocabulary = textmix.SentencePieceVocabulary(hub_file("google-t5/t5-small", "spiece.model"))

    result = filled_meter(make_loader(vocabulary)).result()
    for task in TEXTS:
        assert result[task] == pytest.approx(expected(vocabulary, task, kind == "SentencePiece"))


@pytest.mark.parametrize(
    ("converter", "labels"),
    [
        (textmix.CausalLMFeatureConverter(), "labels"),
        (textmix.CausalLMFeatureConverter(pack=False), "labels"),
        (textmix.PrefixLMFeatureConverter(), "decoder_target_tokens"),
        (textmix.EncDecFeatureConverter(), "decoder_target_tokens"),
    ],
)
def test_a_prompt_is_not_counted(converter, labels):
    result = filled_meter(make_loader(converter=converter, prompts=True), labels).result()
    for task in TEXTS:
        assert result[task] == pytest.approx(expected(textmix.ByteVocabulary(), task))


def test_the_sums_of_the_ranks_add_up_to_the_runs():
    first, second = (filled_meter(make_loader(shard_info=ShardInfo(rank, 2))) for rank in (0, 1))
    first.sums = first.sums + second.sums
    for task in TEXTS:
        assert first.result()[task] == pytest.approx(expected(textmix.ByteVocabulary(), task))

    first.reset()
    nothing = {"loss": math.nan, "tokens": 0, "bits_per_byte": math.nan}
    assert first.result()["sums"] == pytest.approx(nothing, nan_ok=True)


def test_ids_without_a_text_have_a_loss_but_no_bits_per_byte():
    source = textmix.InMemoryDataSource({"train": [{"targets": [8, 9]}]})
    feature = textmix.Feature(textmix.PassThroughVocabulary(10), add_eos=False)
    loader = textmix.Loader(
        textmix.Task("ids", source, {"targets": feature}),
        sequence_length={"targets": 4},
        feature_converter=textmix.LMFeatureConverter(),
        batch_size=1,
        num_epochs=1,
        task_ids=True,
    )
    result = filled_meter(loader).result()["ids"]
    assert result == pytest.approx({"loss": 2, "tokens": 2, "bits_per_byte": math.nan}, nan_ok=True)


def test_shifted_losses_and_a_batch_without_task_ids_are_refused():
    loader = make_loader()
    with pytest.raises(TextmixError, match=r"shape \(4, 63\), but the labels have \(4, 64\)"):
        LossMeter(loader).add(next(loader), np.zeros((4, 63)))

    loader = make_loader(task_ids=False)
    with pytest.raises(TextmixError, match="task_ids=True"):
        LossMeter(loader).add(next(loader), np.zeros((4, 64)))
