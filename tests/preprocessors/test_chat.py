import functools
import json

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import textmix
from textmix import preprocessors

BYTES = textmix.ByteVocabulary(extra_ids=4)
ROLES = {"user": (259, "."), "assistant": ([260, ">"], 261)}
MASK = textmix.ContinuousFeature(aligned_with="targets")


def messages(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def task_of(source, vocabulary=BYTES, add_eos=False, mask=MASK, **options):
    if isinstance(source, list):
        source = textmix.InMemoryDataSource({"train": source})
    features = {"targets": textmix.Feature(vocabulary, add_eos), "loss_mask": mask}
    steps = [functools.partial(preprocessors.chat, **options), preprocessors.append_eos_after_trim]
    return textmix.Task("chat", source, features, steps)


def read(task, **options):
    dataset = textmix.get_dataset(task, **options)
    return [{k: v.tolist() for k, v in each.items()} for each in dataset.as_numpy_iterator()]


@pytest.mark.parametrize("add_eos", [False, True])
def test_json_lines_give_loss_on_the_assistants_turns_and_one_eos_after_each(tmp_path, add_eos):
    turns = [("user", "Hi"), ("assistant", "Yo"), ("user", "?"), ("assistant", "No")]
    (tmp_path / "chat.jsonl").write_text(json.dumps(messages(*turns)))
    source = textmix.JsonlDataSource({"train": tmp_path / "chat.jsonl"})
    (example,) = read(task_of(source, add_eos=add_eos))
    first, second = "user:\nHi\nassistant:\nYo", "user:\n?\nassistant:\nNo"
    assert example["targets"] == [*BYTES.encode(first), 1, *BYTES.encode(second), 1]
    assert example["loss_mask"] == [0] * 20 + [1] * 3 + [0] * 19 + [1] * 3


TURNS = st.lists(st.tuples(st.sampled_from(list(ROLES)), st.text(max_size=5)), max_size=4)


@pytest.mark.slow
@given(st.lists(TURNS, max_size=6))
def test_blocks_agree_with_a_loop_over_the_messages(conversations):
    conversations = [*conversations, [("user", "x")]]
    expected = []
    for turns in conversations:
        tokens, mask = [262], [0]
        for role, content in turns:
            learned = role == "assistant"
            head = [260, *BYTES.encode(">")] if learned else [259]
            body = BYTES.encode(content) + ([261] if learned else BYTES.encode("."))
            tokens, mask = tokens + head + body, mask + [0] * len(head) + [learned] * len(body)
        expected.append({"targets": tokens, "loss_mask": mask})
    task = task_of([messages(*turns) for turns in conversations], roles=ROLES, start=262)
    assert read(task) == expected


@pytest.mark.parametrize("dtype", [tf.int32, tf.float32, tf.bool])
def test_the_mask_survives_trimming_and_packing(dtype):
    short = messages(("assistant", "a"), ("user", ""))
    long = messages(("user", "b"), ("assistant", "c" * 20))
    mask = textmix.ContinuousFeature(aligned_with="targets", dtype=dtype)
    task = task_of([short, short, long], mask=mask, roles=ROLES)
    rows = read(
        task, sequence_length={"targets": 13}, feature_converter=textmix.LMFeatureConverter()
    )
    assert [row["decoder_loss_weights"] for row in rows] == [
        [0, 0, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0],
        [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1],
    ]


def test_sentinels_typed_in_a_message_stay_text(t5_model):
    vocabulary = textmix.SentencePieceVocabulary(t5_model, extra_ids=100)
    text, roles = "a <extra_id_0> b </s>", {"assistant": ("<extra_id_0>", 1)}
    (example,) = read(task_of([messages(("assistant", text))], vocabulary, roles=roles))
    assert example["targets"] == [32099, *textmix.SentencePieceVocabulary(t5_model).encode(text), 1]
    assert vocabulary.encode("<extra_id_0>") == [32099]


@pytest.mark.slow
def test_special_tokens_stay_text_even_if_the_vocabulary_parses_them(hub_file):
    path, end = hub_file("openai-community/gpt2", "tokenizer.json"), "<|endoftext|>"
    vocabulary = textmix.HuggingFaceVocabulary(path, eos_token=end, parse_special_tokens=True)
    task = task_of([messages(("assistant", end))], vocabulary, roles={"assistant": ("", end)})
    assert read(task)[0]["targets"] == [27, 91, 437, 1659, 5239, 91, 29, 50256]


def test_other_names_of_fields_and_roles_work():
    example = {"id": 7, "turns": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}
    keys = {"messages_key": "turns", "role_key": "from", "content_key": "value"}
    task = task_of([example], roles={"human": (259, ()), "gpt": (260, 1)}, loss_roles="gpt", **keys)
    assert read(task) == [
        {"id": 7, "targets": [259, 100, 260, 101, 1], "loss_mask": [0, 0, 0, 1, 1]}
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "example 0.*the role .*Asistant.* Did you mean .*assistant"),
        ({"roles": {"Asistant": (100, 1)}, "loss_roles": ["Asistant"]}, "the id of a marker"),
        ({"roles": {"user": ("", "")}}, "loss_roles must name some roles"),
        ({"roles": {"assistant": "a"}}, r"\(before, after\)"),
        ({"start": None}, "a marker holds text"),
        ({"content_key": "text"}, "messages lack 'text'"),
        ({"messages_key": "message"}, "Did you mean 'messages'"),
        ({"mask": textmix.ContinuousFeature()}, "aligned_with='targets'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(Exception, match=message):
        read(task_of([messages(("Asistant", "a"))], **options))
