"""`add_text_task`, `add_chat_task` and `add_token_task`, from real files."""

import gzip
import json

import numpy as np
import pytest

import textmix
from tests import chats, stored, tokenizer_folders
from tests.chats import BYTES, assistant, user
from tests.sources.test_token_headers import write_llmc
from tests.stored import GPT2_IDS, E, given, write_table
from tests.token_files import write_megatron
from textmix import TextmixError, add_chat_task, add_text_task, add_token_task, preprocessors

HI, YO = [75, 108, 1], [92, 114, 1]
GPT2 = "openai-community/gpt2"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gpt2(hub_file):
    hub_file(GPT2, "config.json")
    return GPT2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"Hi\n\n \t\nYo\n\n"),
        ("a.TXT.gz", gzip.compress(b"Hi\r\nYo", mtime=0)),
        ("a.jsonl", b'{"text": "Hi"}\n{"text": ""}\n{"text": "Yo", "n": 1}\n'),
        ("a.ndjson.gz", gzip.compress(b'{"text": "Hi"}\n{"text": "Yo"}\n', mtime=0)),
        ("a.v2.json", b'[{"text": "Hi"},\n {"text": "Yo"}]'),
        ("a.csv", b"n;Text\n1;Hi\n2;Yo\n"),
        ("a.tsv", b"n\ttext\n1\tHi\n2\tYo\n"),
        ("a.parquet", None),
    ],
)
def test_the_ending_chooses_the_source_of_documents(tmp_path, name, content):
    if content is None:
        write_table(tmp_path / name, [{"text": "Hi"}, {"text": "Yo"}])
    else:
        (tmp_path / name).write_bytes(content)
    task = add_text_task("web", "*" + name[1:], BYTES)
    assert textmix.TaskRegistry.get("web") is task
    assert given(task) == [HI, YO]


def test_blank_documents_are_counted(tmp_path):
    (tmp_path / "a.txt").write_text("Hi\n\n \nYo\n")
    loader = stored.loader(add_text_task("web", "a.txt", BYTES))
    assert len(list(loader)) == 2
    assert loader.stats()["tasks"]["web"]["dropped_by_reason"]["filtered"] == 2


def test_files_may_be_a_list_a_dict_or_a_source(tmp_path):
    first = write_table(tmp_path / "a.jsonl", [{"doc": {"body": "Hi"}}])
    second = write_table(tmp_path / "b.json", [{"doc": {"body": "Yo"}}])
    assert given(add_text_task("list", [first, second], BYTES, field="doc.body")) == [HI, YO]
    task = add_text_task("dict", {"train": first, "test": [second]}, BYTES, field="doc.body")
    assert given(task, split="test") == [YO]

    write_table(first, [{"text": str(number)} for number in range(50)])
    source = textmix.JsonlDataSource({"train": first}).with_holdout(validation=0.2)
    task = add_text_task("held", source, BYTES)
    sizes = [len(given(task, split=split)) for split in ("train", "validation")]
    assert sum(sizes) == 50 and sizes[0] > sizes[1] > 0


@pytest.mark.parametrize(
    ("add", "files", "message"),
    [
        (add_text_task, "data/*", r"Task 't': the ending of 'data/\*' names no format.*\.jsonl"),
        (add_text_task, "a.b/c.gz", "names no format"),
        (add_text_task, ["a.txt", "b.csv"], "a task for each format"),
        (add_text_task, [], "list of files is empty"),
        (add_text_task, "a.npy", "Use add_token_task"),
        (add_chat_task, "a.txt", "Use add_text_task"),
        (add_token_task, "a.txt", "Use add_text_task"),
    ],
)
def test_files_that_do_not_fit_are_an_error_that_gives_the_remedy(add, files, message):
    with pytest.raises(TextmixError, match=message):
        add("t", files, BYTES)
    assert "t" not in textmix.TaskRegistry.names()


def test_other_arguments_go_to_the_part_that_takes_them(tmp_path):
    lines = ['{"id": "a", "text": "Hi"}', "{", '{"id": "b", "text": "x"}', '{"id": "c"}']
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, '{"id": "d", "text": "é"}']), "cp1252")
    task = add_text_task(
        "web",
        "a.jsonl",
        BYTES,
        encoding="cp1252",
        on_error="skip",
        defaults={"text": "Yo"},
        exclude=["b"],
        preprocessors=[preprocessors.filter_python(lambda record: record["text"] != "é")],
    )
    assert given(task) == [HI, YO]
    with pytest.raises(TextmixError, match=r"no argument 'exlude'.*Did you mean 'exclude'"):
        add_text_task("typo", "a.jsonl", BYTES, exlude=["b"])


@pytest.mark.slow
def test_a_models_name_is_enough_where_its_tokenizer_names_no_eos(tmp_path, gpt2):
    (tmp_path / "a.txt").write_text("Hello world\n")
    assert given(add_text_task("web", "a.txt", gpt2)) == [[15496, 995, E]]


def test_a_tokenizer_with_no_known_eos_is_an_error_that_gives_the_remedy(tmp_path, hub_file):
    with open(hub_file(GPT2, "tokenizer.json"), "rb") as file:
        (tmp_path / "tokenizer.json").write_bytes(file.read())
    (tmp_path / "a.txt").write_text("Hello world\n")
    with pytest.raises(TextmixError, match=r"no known EOS.*eos_token=.*<\|endoftext\|>"):
        add_text_task("web", "a.txt", "tokenizer.json")
    task = add_text_task("web", "a.txt", "tokenizer.json", eos_token="<|endoftext|>")
    assert given(task) == [[15496, 995, E]]


@pytest.mark.slow
def test_separators_typed_in_a_text_file_are_an_error_until_the_user_decides(tmp_path, gpt2):
    (tmp_path / "a.txt").write_text("a\na\na\na\n<|endoftext|>\n" * 4)
    with pytest.raises(TextmixError, match="parse_special_tokens=True"):
        given(add_text_task("web", "a.txt", gpt2))
    task = add_text_task("parsed", "a.txt", gpt2, parse_special_tokens=True)
    assert given(task)[3:5] == [[64, E], [E]]


def test_a_tokenizer_that_adds_bos_gives_one_to_texts_and_to_chats_with_no_template(
    tmp_path, hub_file
):
    folder = tokenizer_folders.like_llama(tmp_path, chats.smol_folder(hub_file))
    write_table(tmp_path / "a.jsonl", [{"text": "Hi", "messages": [user("Hi"), assistant("Yo")]}])
    assert given(add_text_task("web", "a.jsonl", folder)) == [[3, 26843, 0]]
    assert given(add_chat_task("plain", "a.jsonl", folder))[0][:2] == [3, 4093]
    assert 3 not in given(add_chat_task("template", "a.jsonl", folder, template=chats.TEMPLATE))[0]


def test_a_chat_task_learns_the_answers_and_takes_the_options_of_chat(tmp_path):
    conversation = [user("A"), assistant("B"), user("C"), assistant("D")]
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(conversation)}\n" * 2)
    task = add_chat_task("chat", "a.jsonl", BYTES, template=chats.TEMPLATE, last_turn_only=True)
    assert given(task, "labels") == [[-100] * 14 + [71, 1]] * 2


def test_the_header_of_a_table_of_instructions_may_have_any_case(tmp_path):
    (tmp_path / "a.csv").write_text("system,instruction,input,output\nS,A,B,C\n")
    (tmp_path / "b.csv").write_text("System Prompt,instruction,INPUT,Output\nS,A,B,C\n")
    usual, other = (
        given(add_chat_task(name, name, BYTES), length=64) for name in ("a.csv", "b.csv")
    )
    assert other == usual
    assert BYTES.decode(usual[0]) == "system:\nS\nuser:\nA\nB\nassistant:\nC"


@pytest.mark.slow
def test_a_chat_task_ends_in_a_learned_eos_if_the_template_has_no_stop_token(tmp_path, gpt2):
    write_table(tmp_path / "a.jsonl", [{"instruction": "Hi", "output": "Yo"}])
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant\n{% endif %}"
    task = add_chat_task("chat", "a.jsonl", gpt2, template=template)
    (labels,) = given(task, "labels", length=64)
    learned = [label for label in labels if label >= 0]
    assert learned == [*task.output_features["targets"].vocabulary.encode("Yo<|im_end|>\n"), E]


def test_each_kind_of_token_file_is_cut_as_it_was_written(tmp_path):
    ids = [11, 12, E, 21, 0]
    np.save(tmp_path / "flat.npy", ids)
    np.save(tmp_path / "matrix.npy", [ids, ids])
    np.array(ids, np.uint16).tofile(tmp_path / "raw.bin")
    write_llmc(tmp_path / "llmc.bin", ids)
    write_megatron(tmp_path / "indexed", [[ids[:1]], [ids[1:]]])

    def examples(pattern, **options):
        textmix.TaskRegistry.remove("ids")
        return given(add_token_task("ids", pattern, GPT2_IDS, **options))

    documents = [[11, 12, E], [21, 0]]
    assert examples("flat.npy") == examples("llmc.bin") == documents
    assert examples("raw.bin", dtype="uint16") == documents
    assert examples("raw.bin", dtype="uint16", bos_id=E) == [[11, 12], [E, 21, 0]]
    assert examples("flat.npy", length=4) == [ids[:4], [0]]
    assert examples("matrix.npy") == [ids, ids]
    assert examples("index*.bin") == examples("indexed.idx") == [ids[:1], ids[1:]]
    with pytest.raises(TextmixError, match="dtype='uint16'"):
        examples("raw.bin")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_table_of_ids_gives_its_labels(tmp_path, name):
    record = {"input_ids": [11, 12, E, E], "attention_mask": [1, 1, 1, 0]}
    write_table(tmp_path / name, [record | {"labels": [-100, -100, E, -100]}])
    assert given(add_token_task("ids", name, GPT2_IDS), "labels") == [[-100, -100, E]]


def test_the_long_documents_of_a_table_without_labels_are_split(tmp_path):
    write_table(tmp_path / "a.parquet", [{"input_ids": list(range(1, 11))}])
    task = add_token_task("ids", "a.parquet", GPT2_IDS)
    rows = given(task, length=4, converter=textmix.CausalLMFeatureConverter())
    assert rows == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]


def test_ready_tasks_are_cached_and_mixed(tmp_path):
    (tmp_path / "a.txt").write_text("Hi\nYo\n")
    write_table(tmp_path / "a.jsonl", [{"prompt": "A", "completion": "B"}])
    write_table(tmp_path / "b.jsonl", [{"input_ids": [5, 6, 1], "labels": [-100, -100, 1]}])
    np.save(tmp_path / "a.npy", [7, 8, 1])
    tasks = [
        add_text_task("text", "a.txt", BYTES, keep=[]),
        add_chat_task("chat", "a.jsonl", BYTES, template=chats.TEMPLATE),
        add_token_task("table", "b.jsonl", BYTES),
        add_token_task("flat", "a.npy", BYTES),
    ]
    for task in tasks:
        textmix.cache_task(task, "cache")
    textmix.add_global_cache_dirs(["cache"])

    mixture = textmix.Mixture("all", tasks, 1)
    labels = sorted(given(mixture, "labels", use_cached=True))
    assert labels == sorted(given(mixture, "labels"))
    assert [[label for label in row if label >= 0] for row in labels] == [
        [69, 1],
        [1],
        [8, 1],
        HI[1:],
        YO[1:],
    ]
