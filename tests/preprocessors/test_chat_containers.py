"""A conversation gives the same tokens, whatever holds it."""

import json
import tempfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from tests import chats
from tests.chats import TEMPLATE, assistant, calling, say, user
from textmix import preprocessors

HI = user("Hi")


def json_array(path, records):
    path.write_text(json.dumps(records, indent=2))
    return textmix.JsonlDataSource({"train": path})


def indented_objects(path, records):
    path.write_text("\n".join(json.dumps(record, indent=2) for record in records))
    return textmix.JsonlDataSource({"train": path})


def parquet(path, records):
    pq.write_table(pa.Table.from_struct_array(pa.array(records)), path)
    return textmix.ParquetDataSource({"train": path})


def _loaded(path, records):
    chats.json_lines(path, records)
    return datasets.Dataset.from_json(str(path), cache_dir=f"{path}.cache")


def hugging_face(path, records):
    return textmix.HuggingFaceDataSource({"train": _loaded(path, records)})


def hugging_face_parquet(path, records):
    _loaded(path, records).to_parquet(f"{path}.parquet")
    return textmix.ParquetDataSource({"train": f"{path}.parquet"})


def memory(path, records):
    return textmix.InMemoryDataSource({"train": records})


MIXING = [json_array, indented_objects, hugging_face, hugging_face_parquet, memory]
CONTAINERS = [*MIXING, parquet]


def tool(name, key):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("before", [[], [preprocessors.filter_python(lambda record: True)]])
def test_calls_and_tools_gain_no_nulls(tmp_path, container, before):
    records = [
        {"messages": [HI, calling("add", {"x": 1})], "tools": [tool("add", "x")]},
        {"messages": [HI, calling("say", {"word": "hi"})], "tools": [tool("say", "word")]},
        {"messages": [HI, calling("scale", {"x": 1.5})]},
    ]
    texts = chats.shown(container(tmp_path / "chats", records), template=TEMPLATE, before=before)
    assert texts == [
        f'tools:{json.dumps([tool("add", "x")])}|U:Hi$A:«[add {{"x": 1}}]$»',
        f'tools:{json.dumps([tool("say", "word")])}|U:Hi$A:«[say {{"word": "hi"}}]$»',
        'U:Hi$A:«[scale {"x": 1.5}]$»',
    ]


@pytest.mark.parametrize("container", MIXING)
@pytest.mark.parametrize("extra", [{}, {"weight": 1}])
def test_contents_of_mixed_types_stay_what_they_were(tmp_path, container, extra):
    answers = ["Café\n", [{"type": "text", "text": "Yo"}], "12", '{"a": 1}']
    records = [{"messages": [HI, assistant(answer, **extra)]} for answer in answers]
    assert chats.shown(container(tmp_path / "chats", records), template=TEMPLATE) == [
        f"U:Hi$A:«{text}$»" for text in ["Café\n", "Yo", "12", '{"a": 1}']
    ]


def test_a_date_among_the_arguments_stays_a_date(tmp_path):
    call = calling("book", {"day": "2024-01-31"})
    records = [{"messages": [call]}]
    source = hugging_face(tmp_path / "chats", records)
    assert chats.shown(source, template=TEMPLATE) == ['A:«[book {"day": "2024-01-31"}]$»']


TEXTS = st.text("ab é☃\n\"\\'{<", min_size=1, max_size=6).map(lambda text: f"x{text}")
# A column has one order of keys, and one type for each.
ARGUMENTS = st.one_of(
    st.fixed_dictionaries({"n": st.integers(-5, 5)}),
    st.fixed_dictionaries({"word": TEXTS}),
    st.fixed_dictionaries({"flags": st.lists(st.booleans(), min_size=1, max_size=2)}),
    st.fixed_dictionaries({"inner": st.sampled_from([{"a": 0.5}, {"b": "c"}])}),
)
EXTRAS = st.fixed_dictionaries({}, optional={"weight": st.sampled_from([0, 1]), "reasoning": TEXTS})


@st.composite
def records(draw):
    messages = []
    for _ in range(draw(st.integers(1, 2))):
        messages.append(user(draw(TEXTS)))
        if draw(st.booleans()):
            messages.append(calling("f", draw(ARGUMENTS), **draw(EXTRAS)))
            messages.append(say("tool", draw(TEXTS), name="f"))
        messages.append(assistant(draw(TEXTS), **draw(EXTRAS)))
    messages[-1].pop("weight", None)
    optional = {"system": TEXTS, "tools": st.sampled_from([[tool("f", "n")], [tool("f", "word")]])}
    return {"messages": messages, **draw(st.fixed_dictionaries({}, optional=optional))}


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(records(), min_size=1, max_size=5))
def test_random_conversations_give_the_same_tokens_from_every_container(conversations):
    with tempfile.TemporaryDirectory() as folder:
        wanted = chats.shown(chats.json_lines(Path(folder, "a"), conversations), template=TEMPLATE)
        assert len(wanted) >= len(conversations)
        for container in CONTAINERS:
            source = container(Path(folder, container.__name__), conversations)
            assert chats.shown(source, template=TEMPLATE) == wanted, container.__name__
