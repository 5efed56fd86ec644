"""Follows the advice of errors word for word. It must lead to the right data."""

import re
import zipfile

import pytest

import textmix
from tests.chats import BYTES, TEMPLATE
from tests.stored import given, write_table
from textmix import TextmixError, add_chat_task, add_text_task, preprocessors

HI, YO = [75, 108, 1], [92, 114, 1]


def advice(pattern, task):
    """Returns the part of a task's error that a pattern's group matches."""
    with pytest.raises(TextmixError, match=pattern) as raised:
        given(task)
    return re.search(pattern, str(raised.value))[1]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_advised_filter_drops_the_bad_answers(tmp_path, name):
    records = [{"prompt": "A", "completion": "B", "label": label} for label in (False, True)]
    write_table(tmp_path / "a.jsonl", [*records, {"prompt": "A", "completion": "B"}])
    (tmp_path / "a.csv").write_text("prompt,completion,label\nA,B,False\nA,B,True\nA,B,\n")
    task = add_chat_task("first", tmp_path / name, BYTES, template=TEMPLATE)
    step = eval(advice(r"as with (filter_python\(.*\))\.", task), vars(preprocessors).copy())
    task = add_chat_task("second", tmp_path / name, BYTES, template=TEMPLATE, preprocessors=[step])
    assert len(given(task)) == 2


def test_a_stated_type_comes_with_the_other_fields(tmp_path):
    records = [{"id": "a", "text": "Hi"}, {"id": "b", "text": "Yo"}, {"id": "c", "text": 7}]
    path = write_table(tmp_path / "a.jsonl", records)
    stated = advice(r"fields=\{(.*)\}, and add .* with None", add_text_task("first", path, BYTES))
    fields = eval(f"{{{stated}, 'id': None}}")
    task = add_text_task("second", path, BYTES, fields=fields, exclude=["a"])
    assert given(task) == [YO, [58, 1]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_each_remedy_for_a_null_text_leaves_the_other_documents(tmp_path, name):
    path = write_table(tmp_path / name, [{"text": "Hi"}, {"text": None}, {"text": "Yo"}])
    advice(r"(defaults=.*filter_python.*on_error=)", add_text_task("first", path, BYTES))
    has_text = preprocessors.filter_python(lambda record: record["text"] is not None)
    remedies = {"defaults": {"text": ""}, "preprocessors": [has_text], "on_error": "skip"}
    for argument, value in remedies.items():
        assert given(add_text_task(argument, path, BYTES, **{argument: value})) == [HI, YO]


def test_the_advised_encoding_and_the_advised_members_of_an_archive_are_read(tmp_path):
    (tmp_path / "a.txt").write_text("Hi\nYo\n", "utf-16")
    encoding = advice(r'Pass encoding="(.*)"', add_text_task("first", tmp_path / "a.txt", BYTES))
    assert given(add_text_task("second", tmp_path / "a.txt", BYTES, encoding=encoding)) == [HI, YO]

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "Hi\nYo\n")
    source = textmix.TextLineDataSource({"train": tmp_path / "a.zip"})
    members = advice("Name its members, as '(.*)'", add_text_task("third", source, BYTES))
    assert given(add_text_task("fourth", members, BYTES)) == [HI, YO]
