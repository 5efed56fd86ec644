"""Finds out, by running it, whether a model keeps the segments of a packed row apart.

The probe has two rows. The logits of B are watched while other tokens are drawn anew:

    A A A A B B B B B B     If a new A moves them, the segments leak.
    C C C C C C C C C C     What a new C moves is rounding.

In most models neither moves them at all. Experts do round differently when other tokens join them.
"""

from typing import Any

import torch

from textmix.core.errors import TextmixError
from textmix.torch.segments import model_inputs

_ROW_LENGTH = 32
_BOUNDARY = 13  # Not at the edge of any kernel's chunk.
_TRIALS = 3
_TOKEN_IDS = 100  # The markers of images and the like have higher ids.
_ROUNDING_MARGIN = 4
_LEAST_ROUNDING = 1e-6  # As a share of the largest logit.
# A kernel that takes one row has no common way to refuse more. Some just fail on a shape.
_FAILURES = (TextmixError, ValueError, RuntimeError, AssertionError, IndexError)


def _bare(model: Any) -> Any:
    """Returns the model inside `DistributedDataParallel` or a wrapper like it."""
    return getattr(model, "module", model)


def _refusal(model: Any, evidence: str) -> TextmixError:
    return TextmixError(
        f"{type(_bare(model)).__name__} does not keep packed examples apart. {evidence} Give each "
        "example a row of its own, with CausalLMFeatureConverter(pack=False). Or, for a model with "
        "convolutions or state-space layers, install its optional GPU kernels."
    )


def _token_id_count(model: Any) -> int:
    config = getattr(_bare(model), "config", None)
    if config is not None and hasattr(config, "get_text_config"):
        config = config.get_text_config()
    return min(getattr(config, "vocab_size", _TOKEN_IDS), _TOKEN_IDS)


def _watched_logits(model: Any, tokens: torch.Tensor, flat: bool) -> torch.Tensor:
    tokens = tokens.to(next(model.parameters()).device)
    segment_ids = torch.ones_like(tokens)
    segment_ids[0, _BOUNDARY:] = 2
    batch = {"input_ids": tokens, "labels": tokens, "segment_ids": segment_ids}
    inputs = model_inputs(batch, flat=flat)
    del inputs["labels"]

    try:
        output = model(**inputs)
    except ValueError as error:
        if "packed" not in str(error):  # transformers says so if it lacks a kernel.
            raise
        raise _refusal(model, str(error)) from error

    logits = getattr(output, "logits", output)
    if hasattr(logits, "full_tensor"):  # Tensor parallelism may leave them divided.
        logits = logits.full_tensor()
    if not torch.is_tensor(logits):
        raise TextmixError(
            f"check_packing needs a model that returns logits, but {type(_bare(model)).__name__} "
            f"returned {type(output).__name__}."
        )
    return logits[0, _BOUNDARY:_ROW_LENGTH].float()


def _leak_and_rounding(model: Any, flat: bool) -> tuple[float, float]:
    """Returns how far the logits move with the segment before, and how far rounding moves them."""
    generator = torch.Generator().manual_seed(0)
    shape = (1 + _TRIALS, 2, _ROW_LENGTH)
    tokens, *draws = torch.randint(_token_id_count(model), shape, generator=generator, device="cpu")
    logits = _watched_logits(model, tokens, flat)
    is_finite = logits.isfinite()  # Some models forbid tokens with infinite logits.
    if not is_finite.any():
        raise TextmixError(
            "check_packing cannot judge this model, as none of its logits is finite."
        )

    def largest_move(replaced: tuple[int, slice]) -> float:
        moves = []
        for draw in draws:
            changed = tokens.clone()
            changed[replaced] = draw[replaced]
            difference = _watched_logits(model, changed, flat) - logits
            moves.append(float(difference[is_finite].abs().max()))
        return max(moves)

    leak = largest_move((0, slice(_BOUNDARY)))
    rounding = largest_move((1, slice(None)))
    least_rounding = _LEAST_ROUNDING * float(logits[is_finite].abs().max())
    return leak, max(_ROUNDING_MARGIN * rounding, least_rounding)


def _probe(model: torch.nn.Module, flat: bool) -> None:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            leak, rounding = _leak_and_rounding(model, flat)
    finally:
        for module, is_training in modes.items():
            module.training = is_training

    if leak > rounding:
        raise _refusal(model, f"A change to one moved the next one's logits by {leak:.2g}.")


def needs_flat_rows(model: torch.nn.Module) -> bool:
    """Returns whether a model keeps segments apart only in a flat row. Raises if it never does."""
    try:
        _probe(model, flat=False)
        return False
    except _FAILURES as error:
        try:
            _probe(model, flat=True)
        except _FAILURES:
            raise error from error.__cause__
        return True


def check_packing(model: torch.nn.Module, *, flat: bool = False) -> None:
    """Raises if one segment of a row can change another's logits in this model.

    It calls the model with `model_inputs` on seven tiny batches, and changes nothing. The answer
    depends on the kernels, so call it once the model is on its device. If the model is sharded,
    every rank calls it.

    Args:
      model: Returns logits, alone or as an attribute.
      flat: What you pass to `model_inputs`.
    """
    if flat:
        _probe(model, flat=True)
    elif needs_flat_rows(model):
        raise TextmixError(
            f"{type(_bare(model)).__name__} takes packed examples only in a single row. Pass "
            "flat=True to model_inputs and to check_packing."
        )
