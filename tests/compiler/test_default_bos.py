"""A transformers model gets the BOS with which its own tokenizer starts each text."""

import dataclasses
import functools

import numpy as np
import pytest

import textmix
from tests import chats, stored, tokenizer_folders
from tests.chats import assistant, user
from tests.stored import given
from textmix import Feature, Task, fingerprints, preprocessors

BOS, EOS = 3, 0
HI = 26843
A, B, C = 81, 278, 265  # "a", " b" and " c".
MARK = textmix.CacheDatasetPlaceholder()
MASK = {"loss_mask": textmix.ContinuousFeature(aligned_with="targets")}
TEXT_STEPS = [preprocessors.tokenize, MARK, preprocessors.append_eos_after_trim]


@pytest.fixture(scope="module")
def llama(tmp_path_factory, hub_file):
    """It has a chat template that writes no BOS, as Zephyr has."""
    folder = tmp_path_factory.mktemp("llama")
    tokenizer_folders.like_llama(folder, chats.smol_folder(hub_file), chat_template=chats.TEMPLATE)
    return textmix.HuggingFaceVocabulary(folder)


def task_of(records, features, steps):
    return Task("t", textmix.InMemoryDataSource({"train": records}), features, steps)


def test_a_text_starts_with_bos_within_the_length_and_its_cache_is_shared(tmp_path, llama):
    task = task_of([{"targets": "a b c"}], {"targets": Feature(llama)}, TEXT_STEPS)
    textmix.cache_task(task, tmp_path)
    textmix.add_global_cache_dirs([tmp_path])
    for use_cached in (False, True):
        assert given(task, use_cached=use_cached) == [[BOS, A, B, C, EOS]]
        assert given(task, length=4, use_cached=use_cached) == [[BOS, A, B, EOS]]
        packed = textmix.CausalLMFeatureConverter()
        rows = given(task, length=3, converter=packed, use_cached=use_cached)
        assert rows == [[BOS, A, B], [C, EOS]]

        loader = stored.loader(task, 4, textmix.LMFeatureConverter(), use_cached=use_cached)
        assert next(loader)["decoder_target_tokens"].tolist() == [[A, B, C, EOS]]


@pytest.mark.parametrize(("add_bos", "ids"), [(False, [A, EOS]), (True, [BOS, A, EOS])])
def test_a_stated_add_bos_decides(llama, add_bos, ids):
    features = {"targets": Feature(llama, add_bos=add_bos)}
    assert given(task_of([{"targets": "a"}], features, TEXT_STEPS)) == [ids]


def test_a_tokenizer_that_only_names_a_bos_adds_none(hub_file):
    smol = textmix.HuggingFaceVocabulary(chats.smol_folder(hub_file))
    assert given(task_of([{"targets": "a"}], {"targets": Feature(smol)}, TEXT_STEPS)) == [[A, 2]]


def test_bos_stands_before_the_inputs_and_the_end_of_a_long_prompt_stays(llama):
    features = dict.fromkeys(["inputs", "targets"], Feature(llama, add_eos=False))
    steps = [preprocessors.tokenize, preprocessors.truncate_inputs_left]
    task = task_of([{"inputs": "a b c", "targets": "a"}], features, steps)
    assert given(task, length={"inputs": 3, "targets": 3}) == [[BOS, B, C, A]]


def test_plain_texts_get_bos_and_what_a_template_wrote_gets_none(llama):
    features = {"targets": Feature(llama), **MASK}
    records = [
        {"prompt": "a", "completion": " b"},
        {"prompt": [user("a")], "completion": [assistant("b")]},
    ]
    text, templated = given(task_of(records, features, [preprocessors.completion]))
    assert text == [BOS, A, B, EOS]
    assert BOS not in templated
    assert given(task_of(records[1:], features, [preprocessors.chat])) == [templated]

    by_roles = functools.partial(preprocessors.chat, roles={"user": (5, 6), "assistant": (7, 8)})
    assert given(task_of(records[1:], features, [by_roles]))[0][:3] == [BOS, 5, A]


def test_both_sides_of_a_pair_start_with_bos(llama):
    features = {}
    for side in ("chosen", "rejected"):
        features[side] = Feature(llama)
        features[f"{side}_loss_mask"] = textmix.ContinuousFeature(aligned_with=side)
    pair = {"prompt": "a", "chosen": " b", "rejected": " c"}
    task = task_of([pair], features, [preprocessors.preference])
    (batch,) = stored.loader(
        task, {"chosen": 4, "rejected": 4}, textmix.PreferenceFeatureConverter()
    )
    assert batch["chosen_input_ids"].tolist() == [[BOS, A, B, EOS]]
    assert batch["rejected_labels"].tolist() == [[-100, -100, C, EOS]]


@pytest.mark.parametrize("steps", [[], [preprocessors.tokenize]])
def test_stored_ids_get_none(tmp_path, llama, steps):
    features = {"targets": Feature(llama, add_eos=False)}
    assert given(task_of([{"targets": [A, B]}], features, steps)) == [[A, B]]
    np.save(tmp_path / "a.npy", [[A, B]])
    source = textmix.TokenArrayDataSource(tmp_path / "a.npy")
    assert given(Task("file", source, features, steps)) == [[A, B]]


def test_an_unstated_add_bos_has_the_fingerprint_of_false():
    @dataclasses.dataclass(frozen=True)
    class Own(Feature):
        pass

    for kind in (Feature, Own):
        unstated, off, on = (
            fingerprints.digest(kind(chats.BYTES, add_bos=value)) for value in (None, False, True)
        )
        assert unstated == off != on
