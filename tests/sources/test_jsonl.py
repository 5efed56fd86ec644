"""JSON Lines: fields, types and bad records."""

import gzip
import json

import pytest
import tensorflow as tf

from textmix import JsonlDataSource, TextmixError


def test_chat_messages_become_a_dict_of_lists(write, listed):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    files = write(json.dumps({"messages": messages, "meta": {"id": 7}}))
    dataset = JsonlDataSource(files).get_dataset("train")
    assert dataset.element_spec["messages"]["role"] == tf.TensorSpec([None], tf.string)
    assert listed(dataset) == [
        {"messages": {"role": ["user", "assistant"], "content": ["Hi", "Hello"]}, "meta": {"id": 7}}
    ]


def test_blank_lines_and_spaces_are_passed_over(write, read):
    assert read(JsonlDataSource(write('\n {"a": 1} \n\r\n\t\n{"a": 2}\n\n'))) == [
        {"a": 1},
        {"a": 2},
    ]


def test_text_stays_text(write, read):
    rows = [{"a": text} for text in ("2024-01-02", "2024-01-02 03:04:05", "007", "null")]
    assert read(JsonlDataSource(write("\n".join(map(json.dumps, rows))))) == rows


def test_fields_that_are_not_named_may_hold_anything(write, read):
    files = write('{"m": {"a": "x", "b": 1}, "c": null}\n{"m": {"a": "y", "b": []}, "d": 2}')
    assert read(JsonlDataSource(files, ["m.a"])) == [{"m": {"a": "x"}}, {"m": {"a": "y"}}]
    with pytest.raises(TextmixError, match=r"no field 'm\.aa'\. Did you mean 'm\.a'"):
        read(JsonlDataSource(files, ["m.aa"]))


def test_a_fraction_after_many_whole_numbers_needs_a_declared_type(write, read):
    files = write('{"score": 1}\n' * 200 + '{"score": 1.5}')
    with pytest.raises(TextmixError, match=r"line 201: .*fields=\{'score': float\}"):
        read(JsonlDataSource(files))
    assert read(JsonlDataSource(files, {"score": float}))[-2:] == [{"score": 1.0}, {"score": 1.5}]


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"} {"text": "b"}', "not valid JSON"),
        ('["a"]', "expected a JSON object, found a list"),
        ('{"txet": "a"}', "'text' is missing"),
        ('{"text": null}', "'text' is null"),
        ('{"text": 7}', "holds a number, where text is expected"),
        (r'{"text": "\ud800"}', "half of a surrogate pair"),
        (r'{"text": "\udc00"}', "half of a surrogate pair"),
        pytest.param('{"text": ' + "[" * 10**6 + "]" * 10**6 + "}", "32 levels", id="deep"),
    ],
)
def test_a_bad_third_line_is_named_or_counted(write, read, skipped, line, message):
    files = write(f'{{"text": "a"}}\n\n{line}\n{{"text": "b"}}\n')
    with pytest.raises(TextmixError, match=f"0-data, line 3: .*{message}"):
        read(JsonlDataSource(files))
    source = JsonlDataSource(files, on_error="skip")
    assert (read(source), skipped(source)) == ([{"text": "a"}, {"text": "b"}], 1)


def test_an_odd_first_record_is_the_one_that_is_blamed(write, read):
    with pytest.raises(TextmixError, match="line 1: the field 'a' holds text"):
        read(JsonlDataSource(write('{"a": "one"}\n{"a": 2}\n{"a": 3}')))


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_its_objects(write, read, indent):
    rows = [{"text": "a"}, {"text": "b"}]
    assert read(JsonlDataSource(write(json.dumps(rows, indent=indent)))) == rows


def test_nesting_is_read_up_to_the_limit(write, read):
    def nested(depth):
        return '{"a": ' * depth + "1" + "}" * depth

    assert read(JsonlDataSource(write(nested(32)))) == [json.loads(nested(32))]
    with pytest.raises(TextmixError, match="more than 32 levels"):
        read(JsonlDataSource(write(nested(33))))


def test_lines_may_end_in_cr_alone(write, read):
    assert read(JsonlDataSource(write('{"a": 1}\r{"a": 2}\r'))) == [{"a": 1}, {"a": 2}]


CONVERSATIONS = [
    [{"content": f"Q{n}", "role": "user"}, {"content": f"A{n}", "role": "assistant"}]
    for n in range(9)
]


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize("layout", ["lines", "windows", "gzip", "array", "indented array"])
def test_a_list_of_messages_is_one_record(write, read, tiny_pieces, layout, count):
    conversations = CONVERSATIONS[:count]
    lines = "".join(f"{json.dumps(each)}\n" for each in conversations)
    data, name = {
        "lines": (lines, "a.jsonl"),
        "windows": ("\ufeff" + lines.replace("\n", "\r\n\r\n"), "a.jsonl"),
        "gzip": (gzip.compress(lines.encode()), "a.jsonl.gz"),
        "array": (json.dumps(conversations), "a.json"),
        "indented array": (json.dumps(conversations, indent=1), "a.json"),
    }[layout]
    assert read(JsonlDataSource(write(data, name))) == [
        {"messages": {"content": [f"Q{n}", f"A{n}"], "role": ["user", "assistant"]}}
        for n in range(count)
    ]


@pytest.mark.parametrize("indent", [None, 1])
def test_one_array_of_records_with_a_role_stays_records(write, read, indent):
    text = json.dumps(CONVERSATIONS[0], indent=indent)
    assert read(JsonlDataSource(write(text, "a.json"))) == CONVERSATIONS[0]
