import json
import shutil

import pyarrow as pa
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from textmix.core.errors import TextmixError
from textmix.vocabularies import hf_engines, long_texts
from textmix.vocabularies.huggingface import HuggingFaceVocabulary

GPT2, BERT, XLMR = (
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = {GPT2: "<|endoftext|>", SMOL: "<|im_end|>", BERT: "[SEP]", XLMR: "</s>"}


@pytest.fixture(
    scope="module", params=[GPT2, SMOL, BERT, pytest.param(XLMR, marks=pytest.mark.slow)]
)
def pair(request, hub_file):
    """Our vocabulary, and the ids that the library gives."""
    path = hub_file(request.param, "tokenizer.json")
    library = tokenizers.Tokenizer.from_file(path)
    library = library.compile() if hasattr(library, "compile") else library
    vocabulary = HuggingFaceVocabulary(path, eos_token=EOS[request.param])
    return vocabulary, lambda text: library.encode(text, add_special_tokens=False).ids


@pytest.fixture
def small(tmp_path):
    """The folder of a word-level tokenizer that pads and truncates."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    words = ["a", "b", "[UNK]", "[END]", "[PAD]"]
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": word, "special": index < 5, **flags}
            for index, word in [*enumerate([*words, "<tool>"])][2:]
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "unk_token": "[UNK]",
            "vocab": {word: index for index, word in enumerate(words)},
        },
    }
    spec["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 4}
    spec["padding"] |= {"pad_type_id": 0, "pad_token": "[PAD]"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    return tmp_path


@pytest.mark.slow
@given(texts=st.lists(st.text(), max_size=5))
@example(texts=["", "Hello 🤗 你好", ".......", "  two  spaces\n", "word " * 2000])
def test_ids_are_the_librarys(pair, texts):
    vocabulary, library = pair
    block = vocabulary._encode_block(pa.array(texts, pa.large_binary()))
    assert block.to_pylist() == [*map(vocabulary.encode, texts)] == [*map(library, texts)]


@pytest.mark.slow
def test_prose_gets_the_librarys_ids_and_its_threads_are_given_back(pair, prose):
    vocabulary, library = pair
    max_threads = getattr(tokenizers, "get_max_threads", int)
    threads = max_threads()
    block = vocabulary._encode_block(pa.array(prose, pa.large_binary()))
    assert block.to_pylist() == [*map(library, prose)]
    assert max_threads() == threads


def test_special_tokens_in_a_text_stay_text(pair):
    vocabulary, _ = pair
    special = hf_engines.added_tokens(vocabulary.tokenizer)
    text = " and ".join(token.content for token in special.values())
    ids = vocabulary.encode(text)
    assert not special.keys() & ids
    assert vocabulary.decode(ids).replace(" ", "").lower() == text.replace(" ", "").lower()


def test_gpt2_has_a_real_token_0_and_no_padding(hub_file):
    hub_file(GPT2, "tokenizer.json")
    gpt2 = HuggingFaceVocabulary(GPT2, eos_token="<|endoftext|>", pad_token="<|endoftext|>")
    assert (gpt2.vocab_size, gpt2.eos_id, gpt2.pad_id, gpt2.unk_id) == (50257, 50256, None, None)
    assert gpt2.encode("Hi!") == [17250, 0]
    assert gpt2.decode([17250, 0, 99999, 50256, 0]) == "Hi!"
    assert gpt2.decode_tf([17250, 0, 99999, 50256, 0]).numpy() == b"Hi!"


def test_nothing_is_padded_or_cut_and_special_tokens_are_parsed_only_if_asked(small):
    text = "a b [END] <tool> z"
    assert HuggingFaceVocabulary(small).encode(text) == [0, 1, 2, 5, 2]
    assert HuggingFaceVocabulary(small, parse_special_tokens=True).encode(text) == [0, 1, 3, 5, 2]


def test_special_ids_come_from_arguments_then_the_configuration(small):
    bare = HuggingFaceVocabulary(str(small))
    assert (bare.eos_id, bare.pad_id, bare.bos_id, bare.unk_id) == (None, None, None, 2)
    config = {"eos_token": {"content": "[END]"}, "pad_token": "[PAD]", "bos_token": "a"}
    (small / "tokenizer_config.json").write_text(json.dumps(config))
    named = HuggingFaceVocabulary(small / "tokenizer.json", bos_token="b")
    assert (named.eos_id, named.pad_id, named.bos_id) == (3, 4, 1)
    assert named != bare


def test_one_tokenizer_at_two_paths_is_equal(small):
    other = shutil.copy(small / "tokenizer.json", small / "other.json")
    assert HuggingFaceVocabulary(small) == HuggingFaceVocabulary(other)
    assert HuggingFaceVocabulary(small) != HuggingFaceVocabulary(other, parse_special_tokens=True)


def test_a_mistyped_token_gets_the_nearest(small):
    with pytest.raises(TextmixError, match=r"Did you mean '\[END\]'"):
        HuggingFaceVocabulary(small, eos_token="[ENDS]").encode_tf("a")


@pytest.mark.parametrize("content", [None, b"", b"{}", b"\n\xff\x05"])
def test_a_missing_or_broken_file_is_refused_on_first_use(tmp_path, content):
    vocabulary = HuggingFaceVocabulary(str(tmp_path / "wrong.json"))
    if content is not None:
        (tmp_path / "wrong.json").write_bytes(content)
    with pytest.raises(TextmixError, match=r"Cannot load the tokenizer .*wrong\.json"):
        vocabulary.encode("a")


@pytest.mark.slow
@pytest.mark.parametrize("fast", ["0", "1"])
def test_a_text_that_is_encoded_in_parts_gets_the_ids_of_the_whole(pair, prose, monkeypatch, fast):
    vocabulary, library = pair
    monkeypatch.setattr(long_texts, "PART", 4096)
    monkeypatch.setenv("TEXTMIX_FAST_ENCODE", fast)
    texts = ["a\x04  12 b", "\n".join(prose), "你好，世界。" * 3000, "b"]
    block = vocabulary._encode_block(pa.array(texts, pa.large_binary()))
    assert block.to_pylist() == [*map(library, texts)]
