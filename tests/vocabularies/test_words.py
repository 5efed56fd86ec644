"""Holds the encoder of distinct words to sentencepiece itself."""

import gzip
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from textmix.vocabularies.sentencepiece import SentencePieceVocabulary, model_proto
from textmix.vocabularies.sentencepiece.words import word_encoder

FRAGMENTS = [
    *" \t\n\r\0\x01\x7f\xa0\u200b\u3000\ufeff\ufffd▁.-0ae<é\u0301¨ﬁ㍿ﷺ🤗你ｶﾞ\u1100\u1161",
    *["  ", " the", " object", " .......", " 00000", "<sep>", " <extra_id_0>", "▁<extra_id_1>"],
    *["</s>", "<unk>", "<0x41>", "Ｘ y"],
]
TEXTS = st.lists(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=30).map("".join), max_size=8
)
SYMBOLS = "<sep>,ﬁ,..,▁▁"


def both(serialized):
    """Returns our encoder, or None, and sentencepiece's, each from and to lists."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)

    def reference(texts):
        return pa.array(map(processor.encode, texts.to_pylist()), pa.large_list(pa.int32()))

    def on_lists(encode):
        return lambda texts: encode(pa.array(["cut", *texts], pa.large_string())[1:]).to_pylist()

    ours = word_encoder(serialized, reference)
    return ours and on_lists(ours), on_lists(reference)


def model_of(scores, model_type=model_proto.UNIGRAM, kinds=None):
    model = model_proto.Model(trainer_spec={"model_type": model_type})
    model.pieces.add(piece=b"<unk>", type=model_proto.UNKNOWN)
    for piece, score in scores.items():
        model.pieces.add(piece=piece.encode(), score=score, type=(kinds or {}).get(piece, 1))
    return model.SerializeToString()


@pytest.mark.parametrize(
    "options",
    [
        None,
        {"byte_fallback": True, "user_defined_symbols": SYMBOLS},
        {"model_type": "bpe", "user_defined_symbols": SYMBOLS},
        {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"},
        {"normalization_rule_name": "nfkc_cf"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("prefix", "squeeze"), [*itertools.product([True, False], repeat=2)])
def test_odd_text_gets_sentencepieces_ids(request, trained, options, prefix, squeeze):
    path = trained(**options) if options else request.getfixturevalue("t5_model")
    overrides = {"add_dummy_prefix": prefix, "remove_extra_whitespaces": squeeze}
    ours, reference = both(SentencePieceVocabulary(path, 2, overrides).sp_model)

    @given(TEXTS)
    def check(texts):
        assert ours(texts * 2) == reference(texts * 2)

    check()


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    scale=st.sampled_from([0.0, 1.0, 0.1, 37.7, 9000.1]),
    noise=st.sampled_from([0, 1e-6, 1e-4, 1e-2]),
    model_type=st.sampled_from([model_proto.UNIGRAM, model_proto.BPE]),
)
def test_models_full_of_near_ties_get_sentencepieces_ids(seed, scale, noise, model_type):
    draw = random.Random(seed)
    pieces = [
        draw.choice(["", "", "▁", "▁▁"]) + "".join(draw.choices("abé", k=draw.randrange(4)))
        for _ in range(40)
    ]
    scores = {p: -scale * len(p) * (1 + noise * draw.random()) for p in ["a", *pieces] if p}
    special = [model_proto.USER_DEFINED, model_proto.UNUSED][: 3 - model_type]
    kinds = {piece: draw.choice(special) for piece in pieces[:2] if piece != "a"}
    ours, reference = both(model_of(scores, model_type, kinds))
    words = ["".join(draw.choices("aaabbé▁?", k=draw.randrange(1, 9))) for _ in range(30)]
    texts = [" ".join(draw.choices(words, k=count)) for count in (1, 5, 3000, 50, 300)]
    assert ours(texts) == reference(texts)


def test_a_near_tie_is_broken_by_what_comes_before_the_word():
    ours, reference = both(model_of({"▁": -1, "a": -1, "aa": -2.0001, "▁x": -9000}))
    assert ours(["aa", "x aa", "aa"]) == reference(["aa", "x aa", "aa"])
    assert ours(["aa", "x aa"]) == [[1, 2, 2], [4, 1, 3]]


@pytest.mark.slow
def test_every_character_is_normalized_as_sentencepiece_does(t5_model):
    ours, reference = both(SentencePieceVocabulary(t5_model).sp_model)
    points = [*range(0xD800), *range(0xE000, 0x20000)]
    texts = [f"{chr(point)} a{chr(point)}" for point in points] + ["ﷺ" * 100_000]
    assert ours(texts) == reference(texts)


@pytest.mark.parametrize(
    "options",
    [
        {"treat_whitespace_as_suffix": True},
        {"model_type": "word"},
        {"model_type": "char"},
    ],
    ids=str,
)
def test_models_that_do_not_split_into_words_stay_with_sentencepiece(trained, prose, options):
    vocabulary = SentencePieceVocabulary(trained(**options))
    ours, reference = both(vocabulary.sp_model)
    assert ours is None
    block = pa.array(prose, pa.large_binary())
    assert vocabulary._encode_block(block).to_pylist() == reference(prose)


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "options", [{"split_by_whitespace": False}, {"user_defined_symbols": ">▁</"}], ids=str
)
def test_pieces_that_span_words_keep_a_model_fast(trained, prose, model_type, options):
    vocabulary = SentencePieceVocabulary(trained(model_type=model_type, **options))
    ours, reference = both(vocabulary.sp_model)
    texts = [*prose, "<a> </b> >  </ > > </>", "> <", " > </"]
    assert ours(texts) == reference(texts)


def test_a_switch_leaves_every_block_to_sentencepiece(t5_model, prose, monkeypatch):
    monkeypatch.setenv("TEXTMIX_FAST_ENCODE", "0")
    vocabulary = SentencePieceVocabulary(t5_model, extra_ids=7)
    found = vocabulary._encode_block(pa.array(prose, pa.large_binary()))
    assert found.to_pylist() == vocabulary.tokenizer.encode(prose)
    monkeypatch.setenv("TEXTMIX_FAST_ENCODE", "no")
    with pytest.raises(ValueError, match="TEXTMIX_FAST_ENCODE must be 0 or 1"):
        vocabulary._encode_block(pa.array(prose, pa.large_binary()))


def test_a_library_that_cuts_otherwise_is_not_replaced():
    other = sentencepiece.SentencePieceProcessor(model_proto=model_of({"▁": -1, "a": -1, "aa": -3}))

    def reference(texts):
        return pa.array(other.encode(texts.to_pylist()), pa.large_list(pa.int32()))

    assert word_encoder(model_of({"▁": -1, "a": -1, "aa": -1}), reference) is None


@pytest.mark.slow
@pytest.mark.parametrize("model", ["t5", "bpe"])
def test_the_corpora_get_sentencepieces_ids_from_many_threads(shared, t5_model, trained, model):
    path = t5_model if model == "t5" else trained(model_type="bpe")
    vocabulary = SentencePieceVocabulary(path, extra_ids=100)
    blocks = []
    for file in sorted(shared.glob("corpora/*/*.*")):
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        blocks.append([*data.split(b"\n"), data[:300_000].rpartition(b"\n")[0]])
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(
            vocabulary._encode_block, [pa.array(b, pa.large_binary()) for b in blocks]
        )
    assert len(blocks) == 12
    assert vocabulary._model._for_blocks != vocabulary._model.encode_each
    for block, result in zip(blocks, results, strict=True):
        expected = pa.array(vocabulary.tokenizer.encode(block, return_type="numpy"), result.type)
        assert result.equals(expected)
