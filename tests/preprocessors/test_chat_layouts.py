"""Each layout of a record gives the conversation that its author meant."""

import functools

import pytest

import textmix
from tests import chats
from tests.chats import TEMPLATE, assistant, calling, say, user
from textmix import TextmixError, preprocessors

HI = user("Hi")
YO = assistant("Yo")
ADD = {"name": "add"}


@pytest.fixture
def shown(tmp_path):
    def texts(*records, **options):
        records = [{"messages": each} if isinstance(each, list) else each for each in records]
        source = chats.json_lines(tmp_path / "chats.jsonl", records)
        return chats.shown(source, **{"template": TEMPLATE, **options})

    return texts


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {"conversation": [{"role": "user", "value": "Hi"}, {"role": "bot", "value": "Yo"}]},
        {"messages": [say("USER", "Hi"), say(" Assistant ", "Yo")]},
        {"messages": [user([{"type": "text", "value": "Hi"}]), assistant(["Y", "o"])]},
        {"messages": '[{"role": "user", "content": "Hi"}, {"role": "gpt", "content": "Yo"}]'},
        {"messages": [HI, assistant(None, refusal="Yo")], "label": True, "images": []},
        {"messages": [HI, YO], "prompt": "Hi", "chosen": [HI, YO], "label": 0, "system": ""},
        {"messages": [HI, assistant("", refusal="Yo", weight=float("nan"))]},
        {"prompt": "Hi", "completion": "Yo", "context": "A note on the record."},
        {"messages": [HI], "completion": [YO]},
        {"instruction": "Hi", "input": "", "output": "Yo", "history": []},
        {"instruction": "Hi", "input": None, "output": "Yo", "prompt": "### Hi", "text": "?"},
        {"prompt": "Hi", "completion": "Yo"},
        {"prompt": [HI], "completion": [HI, YO]},
        {"question": "Hi", "answer": "Yo"},
        {"input": "Hi", "output": "Yo"},
    ],
)
def test_every_layout_of_one_turn_gives_the_same_tokens(shown, record):
    assert shown(record) == ["U:Hi$A:«Yo$»"]


def test_one_file_may_mix_layouts(shown):
    records = [
        [HI, YO],
        {"instruction": "Hi", "output": "Yo"},
        {"prompt": [HI], "completion": [YO]},
    ]
    assert shown(*records) == ["U:Hi$A:«Yo$»"] * 3


def test_alpaca_has_an_input_a_system_prompt_and_a_history_that_is_learned(shown):
    record = {"instruction": "Add.", "input": "1 2", "output": 3, "system": "Count."}
    assert shown(record | {"history": [["Hi", "Yo"]]}) == [
        "S:Count.$U:Hi$A:«Yo$»U:Add.\n1 2$A:«3$»"
    ]


def test_a_csv_file_and_renamed_fields_work_too(tmp_path):
    (tmp_path / "a.csv").write_text('instruction,input,output\nAdd.,"1, 2",3\nHi,,Yo\n')
    source = textmix.CsvDataSource({"train": tmp_path / "a.csv"})
    assert chats.shown(source, template=TEMPLATE) == ["U:Add.\n1, 2$A:«3$»", "U:Hi$A:«Yo$»"]
    source = chats.json_lines(tmp_path / "a", [{"turns": [HI, assistant("Yo")]}])
    rename = functools.partial(preprocessors.rekey, key_map={"messages": "turns"})
    assert chats.shown(source, template=TEMPLATE, before=[rename]) == ["U:Hi$A:«Yo$»"]


def test_answers_within_a_prompt_are_not_learned(shown):
    record = {"prompt": [HI, YO, HI], "completion": [assistant("No")]}
    assert shown(record) == ["U:Hi$A:Yo$U:Hi$A:«No$»"]


def test_a_records_system_prompt_comes_once(shown):
    poet = say("system", "Be a poet.")
    records = [{"system": "Be a poet.", "messages": turns} for turns in ([HI, YO], [poet, HI, YO])]
    assert shown(*records) == ["S:Be a poet.$U:Hi$A:«Yo$»"] * 2
    assert shown(records[0], system_key=None) == ["U:Hi$A:«Yo$»"]
    assert shown([say("developer", "Be a poet."), HI, YO]) == ["S:Be a poet.$U:Hi$A:«Yo$»"]


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"chat_template_kwargs": {"mood": "glad"}}, "mood:glad|"),
        ({"chat_template_kwargs": '{"mood": "</s>"}'}, "mood:</s>|"),
        ({"documents": [{"text": "a"}]}, 'documents:[{"text": "a"}]|'),
        ({"functions": [ADD]}, 'tools:[{"type": "function", "function": {"name": "add"}}]|'),
        ({"tools": '[{"name": "add"}]'}, 'tools:[{"name": "add"}]|'),
    ],
)
def test_the_template_gets_a_records_variables(shown, fields, start):
    assert shown({"messages": [HI, YO], **fields}) == [f"{start}U:Hi$A:«Yo$»"]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("Yo", reasoning="Hm"),
        assistant("Yo", thinking="Hm", reasoning=""),
        assistant("Yo", reasoning_content="Hm", reasoning="Hm"),
        assistant("<think>\nHm\n</think>\n\nYo"),
        assistant("<think>Hm</think>Yo", reasoning="Hm"),
        assistant([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yo"}]),
    ],
)
def test_a_thought_reaches_the_field_that_the_template_reads(shown, answer):
    assert shown([HI, answer]) == ["U:Hi$A:«(Hm)Yo$»"]
    assert shown([HI, answer], drop_thoughts=True) == ["U:Hi$A:«Yo$»"]


def test_each_turn_is_learned_once_with_its_thought_and_the_history_of_its_time(shown):
    call = calling("add", {}, thinking="T1")
    turns = [HI, call, say("tool", "2"), YO, HI, YO, HI, assistant("End", thinking="T2")]
    assert shown(turns, [HI, YO]) == [
        "U:Hi$A:«(T1)[add {}]$»T:2$A:«Yo$»",
        "U:Hi$A:[add {}]$T:2$A:Yo$U:Hi$A:«Yo$»U:Hi$A:«(T2)End$»",
        "U:Hi$A:«Yo$»",
    ]


def test_a_run_resumes_between_the_examples_of_one_conversation(tmp_path):
    turns = [HI, assistant("A", thinking="a")] * 3
    source = chats.json_lines(tmp_path / "chats.jsonl", [{"messages": turns}] * 2)
    with chats.loader(source, template=TEMPLATE) as loader:
        sizes = [int(next(loader)["segment_ids"].sum()) for _ in range(2)]
        state = loader.get_state()
    with chats.loader(source, template=TEMPLATE) as loader:
        loader.set_state(state)
        sizes += [int(batch["segment_ids"].sum()) for batch in loader]
    assert sizes == [12, 21, 30] * 2


@pytest.mark.parametrize(
    "flag",
    [
        *({key: False} for key in ("trainable", "train", "training", "loss")),
        *({key: 0} for key in ("loss_mask", "loss_weight", "weight")),
        {"masked": True},
        {"train": "false", "weight": 1},
    ],
)
def test_a_message_can_ask_not_to_be_learned(shown, flag):
    assert shown([HI, assistant("5", **flag), HI, YO]) == ["U:Hi$A:5$U:Hi$A:«Yo$»"]


def test_a_users_message_can_ask_to_be_learned_but_not_by_its_weight(shown):
    turns = [user("Hi", weight=1.0), YO, user("More", train=True), YO]
    assert shown(turns) == ["U:Hi$A:«Yo$»U:«More$»A:«Yo$»"]


@pytest.mark.parametrize(
    "call",
    [
        calling("go", '{"city":"K\\u00f6ln"}'),
        assistant(None, function_call={"name": "go", "arguments": '{"city": "Köln"}'}),
        assistant(None, tool_calls='[{"name": "go", "parameters": {"city": "Köln"}}]'),
        {"from": "function_call", "value": '{"name": "go", "arguments": {"city": "Köln"}}'},
    ],
)
def test_every_form_of_a_call_gives_the_same_tokens(shown, call):
    assert shown([HI, call]) == ['U:Hi$A:«[go {"city": "Köln"}]$»']


def test_a_null_that_the_author_wrote_stays(shown):
    assert shown([HI, calling("f", {"x": None, "y": 2.0})]) == [
        'U:Hi$A:«[f {"x": null, "y": 2.0}]$»'
    ]


def test_a_correct_file_of_tool_calls_gives_no_warning(shown, caplog):
    turns = [HI, calling("add", {"x": 1}), say("tool", {"r": 2}, tool_call_id="a"), YO]
    assert len(shown([HI, YO], [HI, YO], {"messages": turns, "tools": [ADD]})) == 3
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


PLAIN = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
PLAIN += "{% if add_generation_prompt %}a:{% endif %}"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [HI, YO], "label": False}, "bad answer.*Filter"),
        ({"instruction": "Hi", "output": "Yo", "kto_tag": False}, "bad answer.*Filter"),
        ({"messages": [HI, YO], "images": ["a.png"]}, "'images', which the model would not see"),
        ({"messages": [HI, YO], "tools": [ADD]}, "tools_key=None"),
        ({"messages": [HI, YO], "documents": [{"text": "a"}]}, "has documents"),
        ({"messages": [say("system", "A"), HI, YO], "system": "B"}, "system_key=None"),
        ({"messages": [HI], "chosen": YO, "rejected": YO}, "preprocessors.preference"),
        ({"prompt": "A", "question": "B", "answer": "C"}, "both.*prompt_key"),
        ({"question": "A", "choices": ["B"], "answer": "B"}, "'choices'"),
        ({"instruction": None, "input": "1 2", "output": "3"}, "no 'instruction'"),
        ([HI, assistant({"value": "3", "unit": "m"})], "is not text"),
        ({"text": "Hi"}, "preprocessors.tokenize"),
        ([HI, assistant("Yo", reasoning="Hm")], "drop_thoughts=True"),
        ([HI, assistant("Yo", reasoning="A", thinking="B")], "several thoughts"),
        ([HI, assistant("Yo", loss_weight=0.5)], "must be 0 or 1"),
        ([HI, assistant("Yo", train_detail=[{"train": False}])], "only a part"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_an_error(shown, record, message):
    with pytest.raises(TextmixError, match=message):
        shown(record, template=PLAIN)


def test_a_template_with_no_stop_token_gets_eos_after_each_learned_turn(shown):
    template = PLAIN.replace("</s>", "{{ '\\n' }}")
    assert shown([HI, YO, HI, YO], template=template) == [
        "u:Hi\na:«Yo\n$»",
        "u:Hi\na:Yo\nu:Hi\na:«Yo\n$»",
    ]


@pytest.mark.parametrize(
    "expression",
    [
        "m.content.replace('o', '0') if 'Y' in m.content else m.content",
        "'Y0' if m.content == 'Yo' else m.content",
        "(m.content ~ '') | replace('Yo', 'Y0')",
        "'Y0' if m.content | length == 2 and m.content[1] == 'o' else m.content",
    ],
)
def test_a_template_that_looks_into_a_text_is_rendered_for_each(shown, expression):
    assert shown([HI, YO], template=PLAIN.replace("m.content", expression)) == ["u:Hi$a:«Y0$»"]


def test_a_template_that_trims_its_texts_is_followed(shown):
    template = PLAIN.replace("m.content", "m.content | trim")
    assert shown([user(" Hi\n"), assistant("\nYo ")], template=template) == ["u:Hi$a:«Yo$»"]


def test_the_vocabularys_template_is_the_default(shown, hub_file):
    smol = textmix.HuggingFaceVocabulary(chats.smol_folder(hub_file))
    assert shown(
        {"system": "Be a poet.", "messages": [HI, YO]}, vocabulary=smol, template=None
    ) == [
        "<|im_start|>system\nBe a poet.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n«Yo<|im_end|>»\n"
    ]
    with pytest.raises(TextmixError, match=r"spell a special token.*remove it"):
        shown(*[[HI, assistant("Yo<|im_end|>")]] * 10, vocabulary=smol, template=None)


def test_a_long_conversation_is_masked_under_a_tokenizer_that_normalizes(shown, hub_file):
    path = hub_file("google-t5/t5-small", "tokenizer.json")
    vocabulary = textmix.HuggingFaceVocabulary(path, eos_token="</s>")
    template = PLAIN.replace(":", ": ")
    (text,) = shown(
        [user("ﬁne  day"), assistant("Yes")] * 12, vocabulary=vocabulary, template=template
    )
    assert text.count("«Yes</s>»") == text.count("«") == 12


def test_changed_steps_carry_a_revision_that_enters_no_digest():
    assert (
        preprocessors.chat.textmix_revision[0] == preprocessors.preference.textmix_revision[0] == 2
    )
    digest = textmix.fingerprints.digest(preprocessors.chat)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(preprocessors.chat, "textmix_revision")
        assert textmix.fingerprints.digest(preprocessors.chat) == digest


CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    "part",
    [
        CALL,
        {"name": "add", "args": {"a": 1}, "text": None},
        {"tool_call": CALL},
        {"function": CALL},
        {"value": '{"name": "add", "arguments": {"a": 1}}'},
    ],
)
def test_a_part_of_the_type_tool_call_is_a_tool_call(shown, part):
    call = {"type": "tool_call", **part}
    assert shown([HI, assistant([call])]) == ['U:Hi$A:«[add {"a": 1}]$»']
    with_text = assistant([{"type": "text", "text": "Yo"}, call, call])
    assert shown([HI, with_text]) == ['U:Hi$A:«Yo[add {"a": 1}][add {"a": 1}]$»']
    with pytest.raises(TextmixError, match="'user' calls a tool"):
        shown([user([call]), YO])


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML_ROLES = {role: (f"<|im_start|>{role}\n", "<|im_end|>\n") for role in ("user", "assistant")}


@pytest.mark.parametrize("form", [{"template": CHATML}, {"template": None, "roles": CHATML_ROLES}])
def test_a_stop_marker_that_the_vocabulary_lacks_needs_a_learned_eos(shown, hub_file, form):
    path = hub_file("openai-community/gpt2", "tokenizer.json")
    gpt2 = textmix.HuggingFaceVocabulary(path, eos_token="<|endoftext|>")
    with pytest.raises(TextmixError, match=r"'<\|im_end\|>'.* 7 pieces.*special token.*add_eos"):
        shown([HI, YO], vocabulary=gpt2, **form)
    (text,) = shown([HI, YO], vocabulary=gpt2, add_eos=True, **form)
    assert text.endswith("<|im_start|>assistant\n«Yo<|im_end|>\n<|endoftext|>»")
