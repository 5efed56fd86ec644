"""Converters and lengths as flags give them."""

from collections.abc import Collection
from typing import Any

from textmix.converters.base import FeatureConverter
from textmix.converters.causal import CausalLMFeatureConverter
from textmix.converters.decoder import LMFeatureConverter, PrefixLMFeatureConverter
from textmix.converters.encoder import EncDecFeatureConverter
from textmix.converters.names import NAMES
from textmix.core.errors import TextmixError, choices
from textmix.schedule.options import Packing

_CONVERTERS = {
    "enc_dec": EncDecFeatureConverter,
    "lm": LMFeatureConverter,
    "prefix_lm": PrefixLMFeatureConverter,
    "causal_lm": CausalLMFeatureConverter,
}


def packing_named(strategy: str | None, overflow: str | None, pack: Any = True) -> bool | Packing:
    """Returns a converter's `pack` for `--packing` and `--overflow`. Without them it is `pack`."""
    given: dict[str, Any] = {k: v for k, v in [("strategy", strategy), ("overflow", overflow)] if v}
    if given and pack is not True:
        raise TextmixError(f"--packing and --overflow contradict pack={pack}. Drop one of them.")
    return Packing(**given) if given else pack


def converter_named(
    name: str, features: Collection[str], pack: bool | Packing = True, bos_id: int | None = None
) -> FeatureConverter | None:
    """`auto` is `enc_dec` if there are inputs, and else `lm`. `none` gives None."""
    if name not in NAMES:
        raise TextmixError(f"No converter is named {name!r}. {choices(name, NAMES, 'names')}")
    if name == "auto":
        name = "enc_dec" if "inputs" in features else "lm"
    if name != "none":
        return _CONVERTERS[name](pack=pack, bos_id=bos_id)
    if isinstance(pack, Packing) or bos_id is not None:
        raise TextmixError(
            "--packing, --overflow and --bos_id are options of a converter. Name one with "
            "--feature_converter."
        )
    return None


def parse_lengths(text: str | None) -> dict[str, int] | None:
    """Reads `inputs=512,targets=114`, or a number, which is the length of `targets`."""
    if not text:
        return None
    if text.strip().isdecimal():
        text = f"targets={text}"
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    lengths = {key.strip(): int(size) for key, _, size in pairs if size.strip().isdecimal()}
    if len(lengths) < len(pairs) or not all(lengths) or not all(lengths.values()):
        raise TextmixError(
            f"Write --sequence_length as 512 or as inputs=512,targets=114, not as {text!r}. Name "
            "each feature once, with a length of at least 1."
        )
    return lengths
