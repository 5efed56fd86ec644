"""The catalogue's vocabularies. Each is read when it is first used.

TEXTMIX_T5_VOCABULARY and TEXTMIX_MT5_VOCABULARY, if set at import, name other copies of the files.
"""

import os

import textmix

T5 = textmix.SentencePieceVocabulary(
    os.environ.get("TEXTMIX_T5_VOCABULARY", "hf://google-t5/t5-small/spiece.model"), extra_ids=100
)
# This model's last 100 pieces are its sentinels.
MT5 = textmix.SentencePieceVocabulary(
    os.environ.get("TEXTMIX_MT5_VOCABULARY", "hf://google/mt5-small/spiece.model")
)

T5_FEATURES = {"inputs": textmix.Feature(T5), "targets": textmix.Feature(T5)}
MT5_FEATURES = {"inputs": textmix.Feature(MT5), "targets": textmix.Feature(MT5)}
