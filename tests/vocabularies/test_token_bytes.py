"""The bytes that ids stand for add up to those of the text."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import textmix
from tests import tokenizer_folders

KEEPS_TEXT = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.fixture(scope="module")
def llama_like(tmp_path_factory):
    """A `tokenizer.json` with SentencePiece's space marker, byte fallback and an added word."""
    spec = json.loads(json.dumps(tokenizer_folders.LLAMA))
    del spec["normalizer"]["normalizers"][0]  # It would put a space before each text.
    ids = spec["model"]["vocab"]
    for token in ["é", *(f"<0x{byte:02X}>" for byte in range(256))]:
        ids[token] = len(ids)
    spec["model"]["byte_fallback"] = True
    spec["added_tokens"].append(tokenizer_folders.token("<café>", id=len(ids), special=False))
    path = tmp_path_factory.mktemp("llama") / "tokenizer.json"
    path.write_text(json.dumps(spec))
    return path


@pytest.fixture(scope="module", params=["bytes", "byte-level BPE", "SentencePiece", "its JSON"])
def lossless(request, trained, hub_file, llama_like):
    if request.param == "bytes":
        return textmix.ByteVocabulary(2)
    if request.param == "byte-level BPE":
        path = hub_file("openai-community/gpt2", "tokenizer.json")
        return textmix.HuggingFaceVocabulary(path, eos_token="<|endoftext|>")
    if request.param == "its JSON":
        return textmix.HuggingFaceVocabulary(llama_like, eos_token="</s>")
    path = trained(byte_fallback=True, add_dummy_prefix=False, **KEEPS_TEXT)
    return textmix.SentencePieceVocabulary(path)


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
@example(text="  A [café] 🤗 你好\n\n<café> </s><|endoftext|> <0x41>")
def test_the_bytes_of_a_texts_ids_are_the_texts(lossless, text):
    byte_counts = lossless.token_bytes()
    assert byte_counts.shape == (lossless.vocab_size,)
    assert byte_counts[[*lossless.encode(text), lossless.eos_id]].sum() == len(text.encode())


@pytest.mark.slow
def test_sentinels_and_unknown_text_have_none_and_an_added_space_has_one(t5_model, hub_file):
    text = "Grüße aus Köln"
    pieces = textmix.SentencePieceVocabulary(t5_model, extra_ids=100)
    as_json = textmix.HuggingFaceVocabulary(hub_file("google-t5/t5-small", "tokenizer.json"))
    for vocabulary in (pieces, as_json):
        byte_counts = vocabulary.token_bytes()
        assert (byte_counts == 0).nonzero()[0].tolist() == [0, 1, 2, *range(32000, 32100)]
        assert byte_counts[vocabulary.encode(text)].sum() == len(text.encode()) + 1


def test_a_vocabulary_whose_ids_do_not_spell_the_text_gives_none(hub_file):
    bert = textmix.HuggingFaceVocabulary(
        hub_file("google-bert/bert-base-uncased", "tokenizer.json")
    )
    assert bert.token_bytes() is None
    assert textmix.PassThroughVocabulary(10).token_bytes() is None
    assert textmix.UnigramVocabulary(["a"]).token_bytes() is None
