"""A tokenizer means what its folder says. tests/torch compares these folders with transformers."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pyarrow as pa
import pytest

import textmix
from tests import chats, tokenizer_folders
from textmix import HuggingFaceVocabulary, TextmixError, preprocessors


@pytest.fixture(scope="module")
def smol(hub_file):
    return chats.smol_folder(hub_file)


@pytest.mark.slow
@pytest.mark.parametrize("case", tokenizer_folders.CASES.values(), ids=tokenizer_folders.CASES)
def test_the_configuration_decides_the_ids(tmp_path, smol, case):
    vocabulary = HuggingFaceVocabulary(case.written(tmp_path, smol), parse_special_tokens=True)
    assert (vocabulary.encode(case.text), vocabulary.eos_id) == (case.ids, case.eos_id)


def test_a_record_with_tools_gets_the_template_for_tools(tmp_path, smol):
    shutil.copy(smol / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    (tmp_path / "chat_template.jinja").write_text("plain " + chats.TEMPLATE)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(chats.TEMPLATE)
    record = {"messages": [chats.user("Hi"), chats.assistant("Yo")]}
    source = chats.json_lines(tmp_path / "chats", [record, record | {"tools": [{"name": "f"}]}])
    plain, with_tools = chats.shown(source, vocabulary=HuggingFaceVocabulary(tmp_path))
    assert plain.startswith("plain")
    assert with_tools.startswith('tools:[{"name": "f"}]')


@pytest.mark.slow
def test_a_texts_ids_do_not_depend_on_the_size_of_its_block(smol):
    vocabulary = HuggingFaceVocabulary(smol)
    points = [0x180E, 0x1C89, 0xA7CB, 0x10D40, 0x2EBF0, *range(0x80, 0xD800, 97)]
    texts = [f"a{chr(point)}'s  {chr(point)}1" for point in points] + ["plain " * 4000]
    block = vocabulary._encode_block(pa.array(texts, pa.large_binary()))
    assert block.to_pylist() == list(map(vocabulary.encode, texts))


def tokens(vocabulary, *texts):
    source = textmix.InMemoryDataSource({"train": [{"targets": text} for text in texts]})
    steps = [preprocessors.tokenize, preprocessors.append_eos]
    task = textmix.Task("tales", source, {"targets": textmix.Feature(vocabulary)}, steps)
    converter = textmix.CausalLMFeatureConverter(pack=False)
    options = {"sequence_length": {"targets": 32}, "batch_size": 1, "num_epochs": 1}
    loader = textmix.Loader(task, feature_converter=converter, shuffle=False, **options)
    return [batch["input_ids"][batch["segment_ids"] > 0].tolist() for batch in loader]


def test_many_records_spelling_a_special_token_is_an_error_until_the_user_decides(smol):
    tale = "One tale.<|endoftext|>"

    def vocabulary(**options):
        return HuggingFaceVocabulary(smol, eos_token="<|endoftext|>", **options)

    with pytest.raises(TextmixError, match=r"2 of the first 3 .*endoftext.*parse_special_tokens"):
        tokens(vocabulary(), tale, tale, "a")
    with pytest.raises(TextmixError, match=r"19 of the first 96 .*parse_special_tokens"):
        tokens(vocabulary(), *["a", "b", "c", "d", "<|endoftext|>"] * 20)
    assert len(tokens(vocabulary(), *[tale, *"a" * 24] * 4)) == 100
    spelled = [*vocabulary().encode(tale), 0]
    assert tokens(vocabulary(), tale, "a", "b")[0] == spelled
    assert tokens(vocabulary(parse_special_tokens=False), tale) == [spelled]
    parsed = [*vocabulary().encode("One tale."), 0]
    assert tokens(vocabulary(parse_special_tokens=True), tale, "One tale.") == [parsed] * 2


@pytest.fixture
def hub(smol):
    """A Hub on loopback with one model. It answers 503 for the names in `broken`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            is_there = name in ("tokenizer.json", "tokenizer_config.json")
            body = (smol / name).read_bytes() if is_there and name not in server.broken else b""
            self.send_response(503 if name in server.broken else 200 if is_there else 404)
            if name not in server.broken:
                self.send_header("X-Repo-Commit", "a" * 40)
                self.send_header(
                    *(
                        ("ETag", hashlib.sha256(body).hexdigest())
                        if is_there
                        else ("X-Error-Code", "EntryNotFound")
                    )
                )
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.broken = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


LOAD = """
import json, time, textmix
time.sleep = lambda seconds: None  # The Hub's client waits between its tries.
vocabulary = textmix.HuggingFaceVocabulary("some/model")
try:
    print(json.dumps([vocabulary.eos_id, list(vocabulary._chat_templates)]))
except textmix.TextmixError as error:
    print(json.dumps(str(error)))
"""


@pytest.mark.slow
def test_a_file_that_the_hub_fails_to_give_is_not_taken_for_absent(tmp_path, hub):
    def load(*broken):
        hub.broken = set(broken)
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        settings |= {"HF_HUB_CACHE": str(tmp_path), "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", LOAD]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, check=True)
        return json.loads(done.stdout)

    for name in ("tokenizer_config.json", "chat_template.jinja"):
        assert f"Cannot fetch {name}" in load(name)
    assert load() == [2, ["default"]]
    assert load("tokenizer_config.json", "chat_template.jinja") == [2, ["default"]]  # Now cached.
