"""The names of `seqio.vocabularies`."""

from textmix import (
    ByteVocabulary,
    PassThroughVocabulary,
    SentencePieceVocabulary,
    UnigramVocabulary,
    Vocabulary,
)

__all__ = [
    "PAD_ID",
    "ByteVocabulary",
    "PassThroughVocabulary",
    "SentencePieceVocabulary",
    "UnigramVocabulary",
    "Vocabulary",
]

PAD_ID = 0
