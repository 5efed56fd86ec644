"""The ready tasks give the ids that transformers gives."""

import pytest
import transformers

import textmix
from tests import chats, stored, tokenizer_folders
from tests.chats import SMOL, assistant, say, user

TEXTS = ["Hello, world.", " A naïve café costs 12 euros.\nIt is open.", "def f(x):\n    return x"]
CONVERSATIONS = [
    [user("Hi"), assistant("Hello there.")],
    [say("system", "Be brief."), user("2+2?"), assistant("Four."), user("Sure?"), assistant("Yes")],
]
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n\n{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}"
)


@pytest.fixture
def model(request, tmp_path, hub_file):
    if request.param != "like Llama":
        hub_file(request.param, "tokenizer.json")
        return request.param
    smol = chats.smol_folder(hub_file)
    return tokenizer_folders.like_llama(tmp_path, smol, chat_template=LLAMA_TEMPLATE)


@pytest.mark.parametrize(
    "model",
    ["openai-community/gpt2", "FacebookAI/roberta-base", "google-t5/t5-small", SMOL, "like Llama"],
    indirect=True,
)
def test_a_text_task_gives_the_tokenizers_ids_and_one_eos(tmp_path, model):
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    eos = [theirs.eos_token_id]
    expected = [ids if ids[-1:] == eos else ids + eos for ids in theirs(TEXTS)["input_ids"]]

    path = stored.write_table(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    for name, vocabulary in {"by_name": model, "by_object": theirs}.items():
        assert stored.given(textmix.add_text_task(name, path, vocabulary), length=64) == expected


@pytest.mark.parametrize("model", [SMOL, "like Llama"], indirect=True)
def test_a_chat_task_gives_the_ids_of_the_chat_template(tmp_path, model):
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    expected = [theirs.apply_chat_template(each)["input_ids"] for each in CONVERSATIONS]

    path = stored.write_table(tmp_path / "a.jsonl", [{"messages": each} for each in CONVERSATIONS])
    for name, vocabulary in {"by_name": model, "by_object": theirs}.items():
        task = textmix.add_chat_task(name, path, vocabulary)
        assert stored.given(task, length=128) == expected
        labels = stored.given(task, "labels", length=128)[1]
        learned = theirs.decode([label for label in labels if label >= 0])
        assert learned == "Four.<|im_end|>Yes<|im_end|>"
