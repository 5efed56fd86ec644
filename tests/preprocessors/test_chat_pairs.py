"""Preference pairs, and prompts with completions."""

import json

import pytest

import textmix
from tests import chats
from tests.chats import TEMPLATE, assistant, say, user
from textmix import TextmixError, preprocessors

ASK = user("A colour?")
POET = say("system", "Be a poet.")
TEAL = assistant("Teal")
LOUD = assistant("Loud")
TEXTS = {"chosen": "Teal", "rejected": "Loud"}
WHOLE = {"chosen": [ASK, TEAL], "rejected": [ASK, LOUD]}


@pytest.fixture
def pair(tmp_path):
    def texts(record, **options):
        source = chats.json_lines(tmp_path / "pairs.jsonl", [record])
        return chats.shown(source, preprocessors.preference, **options)

    return texts


@pytest.fixture
def completed(tmp_path):
    def texts(*records, **options):
        source = chats.json_lines(tmp_path / "texts.jsonl", records)
        return chats.shown(source, preprocessors.completion, **options)

    return texts


@pytest.fixture(scope="module")
def smol(hub_file):
    return textmix.HuggingFaceVocabulary(chats.smol_folder(hub_file))


@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": [{"from": "human", "value": "A colour?"}],
            "chosen": {"from": "gpt", "value": "Teal"},
            "rejected": {"from": "gpt", "value": "Loud"},
        },
        {"messages": [ASK], "chosen": TEAL, "rejected": LOUD},
        {"messages": [ASK, TEAL], **WHOLE},
        {"messages": [ASK, TEAL], "prompt": "A colour? ", **WHOLE},
        {"question": "A colour?", **TEXTS},
        {"input": "A colour?", **TEXTS},
        {"instruction": "A colour?", "chosen_response": "Teal", "rejected_response": "Loud"},
        {"input": {"messages": [ASK]}, "preferred_output": [TEAL], "non_preferred_output": [LOUD]},
        {"chosen": "A colour? Teal", "rejected": "A colour? Loud"},
        {side: f"\n\nHuman: A colour?\n\nAssistant: {text}" for side, text in TEXTS.items()},
        WHOLE,
    ],
)
def test_every_layout_of_a_pair_keeps_its_prompt(pair, record):
    assert pair(record, template=TEMPLATE) == ["U:A colour?$A:«Teal$»", "U:A colour?$A:«Loud$»"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [POET, ASK], **WHOLE},
        {"prompt": "A colour?", "system": "Be a poet.", **TEXTS},
        {"system": "Be a poet.", **WHOLE},
        {"prompt": [POET], **WHOLE},
        {"prompt": [ASK], "chosen": [POET, ASK, TEAL], "rejected": [POET, ASK, LOUD]},
    ],
)
def test_the_system_prompt_and_the_question_each_come_once(pair, record):
    assert pair(record, template=TEMPLATE)[0] == "S:Be a poet.$U:A colour?$A:«Teal$»"


def test_a_pairs_history_is_not_learned(pair):
    record = {"instruction": "Again?", "history": [["Hi", "Yo"]], **TEXTS}
    assert pair(record, template=TEMPLATE)[1] == "U:Hi$A:Yo$U:Again?$A:«Loud$»"


def test_a_question_is_a_users_turn_where_the_vocabulary_has_a_template(pair, smol):
    record = {"question": "A colour?", **TEXTS}
    assert pair(record)[0] == "A colour?«Teal»"
    chosen, _ = pair(record, vocabulary=smol)
    assert chosen.endswith("user\nA colour?<|im_end|>\n<|im_start|>assistant\n«Teal<|im_end|>»\n")


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"question": "A colour?", **TEXTS}, {"prompt_key": "questoin"}),
        ({"problem": "A colour?", **TEXTS}, {}),
        ({"problem": "A colour?", "chosen": "It is teal", "rejected": "It is loud"}, {}),
        ({"problem": "A colour?", "chosen": [TEAL], "rejected": [LOUD]}, {"template": TEMPLATE}),
        ({"question": "A colour?", "query": "A sound?", **TEXTS}, {}),
        ({"prompt": "A sound?", **WHOLE}, {"template": TEMPLATE}),
    ],
)
def test_a_prompt_that_is_not_certain_is_an_error_that_names_prompt_key(pair, record, options):
    with pytest.raises(TextmixError, match="prompt_key"):
        pair(record, **options)


def test_prompt_key_none_says_that_no_field_is_the_prompt(pair):
    record = {"problem": "?", "chosen": "It is teal", "rejected": "It is loud"}
    assert pair(record, prompt_key=None) == ["It is« teal»", "It is« loud»"]
    assert pair(record | {"prompt": ""}) == ["It is« teal»", "It is« loud»"]


def test_both_losses_start_at_one_place(pair, smol):
    record = {"prompt": "The answer is ", "chosen": "blue", "rejected": "7"}
    assert pair(record, vocabulary=smol) == ["The answer is« blue»", "The answer is« 7»"]


def test_a_prompt_and_its_completion_get_the_ids_of_the_whole_text(tmp_path, smol):
    source = chats.json_lines(tmp_path / "a", [{"prompt": "Answer: ", "completion": "blue"}])
    (batch,) = chats.loader(source, preprocessors.completion, smol, add_eos=True)
    ids = [*smol.encode("Answer: blue"), smol.eos_id]
    assert batch["input_ids"][batch["segment_ids"] > 0].tolist() == ids
    assert batch["labels"][batch["labels"] >= 0].tolist() == [*smol.encode(" blue"), smol.eos_id]


def test_a_completion_may_be_messages_and_have_other_names(completed):
    record = {"q": [ASK, LOUD, ASK], "a": [TEAL], "system": "Be a poet."}
    assert completed(record, prompt_key="q", completion_key="a", template=TEMPLATE) == [
        "S:Be a poet.$U:A colour?$A:Loud$U:A colour?$A:«Teal$»"
    ]
    with pytest.raises(TextmixError, match="Pass prompt_key"):
        completed(record)


def test_a_completion_with_a_false_label_is_refused(completed):
    with pytest.raises(TextmixError, match="Filter such records"):
        completed({"prompt": "2+2=", "completion": "5", "label": False})


def test_completions_that_spell_eos_need_a_decision(completed, hub_file):
    record = {"prompt": "Tell:", "completion": " One tale.<|im_end|>"}
    folder = chats.smol_folder(hub_file)
    with pytest.raises(TextmixError, match="parse_special_tokens"):
        completed(record, vocabulary=textmix.HuggingFaceVocabulary(folder))
    parsing = textmix.HuggingFaceVocabulary(folder, parse_special_tokens=True)
    assert completed(record, vocabulary=parsing, add_eos=True) == ["Tell:« One tale.<|im_end|>»"]


@pytest.mark.parametrize(
    "record",
    [
        WHOLE,
        {"prompt": [ASK], "chosen": TEAL, "rejected": LOUD},
        {"prompt": ASK, "chosen": [TEAL], "rejected": [{"from": "gpt", "value": "Loud"}]},
    ],
)
def test_messages_as_json_text_are_messages(pair, smol, record):
    as_text = {key: json.dumps(value) for key, value in record.items()}
    assert pair(as_text, vocabulary=smol) == pair(WHOLE, vocabulary=smol)


@pytest.mark.parametrize("step", [preprocessors.completion, preprocessors.chat])
def test_a_prompt_and_its_completion_may_be_messages_as_json_text(tmp_path, step):
    record = {"prompt": json.dumps([ASK]), "completion": json.dumps(TEAL)}
    source = chats.json_lines(tmp_path / "a.jsonl", [record])
    assert chats.shown(source, step, template=TEMPLATE) == ["U:A colour?$A:«Teal$»"]


@pytest.mark.parametrize(
    "text", ['{"a": 1}', '[{"role": "admin", "content": "x"}]', '{"role": "user"}', "[]", '{"a']
)
def test_other_json_stays_text(completed, text):
    assert completed({"prompt": "Say:", "completion": text}) == [f"Say:«{text}»"]


def test_messages_as_python_prints_them_are_an_error(pair):
    with pytest.raises(
        TextmixError, match=r"'chosen' holds messages as Python prints.*json\.dumps"
    ):
        pair({key: str(value) for key, value in WHOLE.items()})


@pytest.mark.parametrize("has_prompt", [False, True])
def test_transcripts_get_the_vocabularys_template(pair, smol, has_prompt):
    start = "\n\nHuman: A colour?\n\nAssistant:"
    record = {side: f"{'' if has_prompt else start} {text}" for side, text in TEXTS.items()}
    record |= {"prompt": start} if has_prompt else {}
    assert pair(record, vocabulary=smol) == pair(WHOLE, vocabulary=smol)
    assert pair(record) == [f"{start}« Teal»", f"{start}« Loud»"]


@pytest.mark.parametrize(
    "equal",
    [
        {"prompt": "A colour?", "chosen": "Teal", "rejected": "Teal"},
        {"chosen": "Teal", "rejected": "Teal"},
        {"prompt": "A colour?", "chosen": "Teal", "rejected": json.dumps([ASK, TEAL])},
    ],
)
def test_a_pair_whose_sides_are_equal_is_dropped_and_counted(tmp_path, equal):
    source = chats.json_lines(tmp_path / "a.jsonl", [equal, {"prompt": "A colour?", **TEXTS}])
    loader = chats.loader(source, preprocessors.preference, template=TEMPLATE)
    assert len(list(loader)) == 1
    dropped = loader.stats()["tasks"]["chats"]["dropped_by_reason"]
    assert (dropped["filtered"], dropped["malformed"]) == (1, 0)


def test_a_pair_under_other_names_is_an_error_that_names_the_arguments(pair):
    record = {"prompt": "Q:", "good": "a", "bad": "b"}
    with pytest.raises(TextmixError, match=r"bad, good, prompt.*chosen_key"):
        pair(record)
    with pytest.raises(TextmixError, match="rejected_key"):
        pair(record, chosen_key="good")
    assert pair(record, chosen_key="good", rejected_key="bad") == ["Q:«a»", "Q:«b»"]
