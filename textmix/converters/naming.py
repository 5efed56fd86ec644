"""Converters and lengths as flags give them."""

from collections.abc import Collection

from textmix.converters.base import FeatureConverter
from textmix.converters.decoder import LMFeatureConverter, PrefixLMFeatureConverter
from textmix.converters.encoder import EncDecFeatureConverter
from textmix.engine.errors import TextmixError
from textmix.packing.options import Packing

_CONVERTERS = {
    "enc_dec": EncDecFeatureConverter,
    "lm": LMFeatureConverter,
    "prefix_lm": PrefixLMFeatureConverter,
}


def converter_named(
    name: str, features: Collection[str], pack: bool | Packing = True
) -> FeatureConverter | None:
    """`auto` is `enc_dec` if there are inputs, and else `lm`. `none` gives None."""
    if name == "auto":
        name = "enc_dec" if "inputs" in features else "lm"
    return None if name == "none" else _CONVERTERS[name](pack=pack)


def parse_lengths(text: str | None) -> dict[str, int] | None:
    """Reads `inputs=512,targets=114`."""
    if not text:
        return None
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    found = {key.strip(): int(size) for key, _, size in pairs if size.strip().isdecimal()}
    if len(found) < len(pairs) or not all(found) or not all(found.values()):
        raise TextmixError(
            f"Write --sequence_length as inputs=512,targets=114, not as {text!r}. Name each "
            "feature once, with a length of at least 1."
        )
    return found
