"""Tells attention kernels and transformers' models where the segments of packed rows are."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from textmix.converters.causal import NO_LABEL
from textmix.core.errors import TextmixError, check_positive

_SEGMENT_IDS = ("segment_ids", "decoder_segment_ids", "targets_segment_ids")


def _segment_ids(batch: Mapping[str, Any]) -> torch.Tensor:
    for key in _SEGMENT_IDS:
        if key in batch:
            return torch.atleast_2d(torch.as_tensor(batch[key]))
    raise TextmixError(f"cu_seqlens needs one of {_SEGMENT_IDS}, but got {list(batch)}.")


def _starts(segment_ids: torch.Tensor, align: int | None) -> torch.Tensor:
    """Returns whether each position begins a segment, or the padding at its row's end."""
    row_length = segment_ids.shape[-1]
    columns = torch.arange(row_length, device=segment_ids.device)
    is_token = segment_ids != 0

    starts = torch.ones_like(is_token)
    starts[..., 1:] = is_token[..., 1:] & (segment_ids[..., 1:] != segment_ids[..., :-1])

    if align is None:
        has_gaps = bool((is_token[..., 1:] & ~is_token[..., :-1]).any())
        align = math.gcd(*starts.nonzero()[:, -1].tolist()) if has_gaps else 1

    token_ends = ((columns + 1) * is_token).amax(-1, keepdim=True)
    padding_starts = (token_ends + align - 1) // align * align
    return starts | (columns == padding_starts)


def _edges(starts: torch.Tensor, size: int | None) -> torch.Tensor:
    edges = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().to(torch.int32)
    if size is None:
        return edges

    check_positive("size", size)
    if len(edges) > size:
        raise TextmixError(
            f"This batch has {len(edges)} cumulative lengths, but size is {size}. With "
            "Packing(max_segments=n), a size of rows * (n + 1) + 1 always holds them."
        )
    return torch.cat([edges, edges[-1].expand(size - len(edges))])


def cu_seqlens(
    batch: Mapping[str, Any], *, size: int | None = None, align: int | None = None
) -> torch.Tensor:
    """Returns the int32 cumulative lengths of a batch's segments, with its rows laid end to end.

    The padding at a row's end counts as one more segment, so the last value is the number of
    positions. A gap that `Packing(align=)` leaves belongs to the segment before it.

        segment_ids [[1, 1, 2, 0], [1, 1, 1, 1]]  ->  [0, 2, 3, 4, 8]
        segment_ids [[1, 0, 2, 2, 2, 0, 0, 0]]    ->  [0, 2, 6, 8]

    Args:
      batch: Tensors or arrays with segment ids.
      size: The length of the result, for `torch.compile`. The last value is repeated to fill it.
      align: That of the `Packing`. Without it, only a batch with a gap between two segments shows
        that a row's last segment needs its gap too.
    """
    if align is not None:
        check_positive("align", align)
    return _edges(_starts(_segment_ids(batch), align), size)


def kept_positions(segment_ids: torch.Tensor) -> torch.Tensor:
    """Returns which positions hold a token. A model needs one, so mere padding keeps its first."""
    is_kept = (segment_ids != 0).contiguous()
    if not is_kept.any():
        is_kept.view(-1)[0] = True
    return is_kept


def model_inputs(
    batch: Mapping[str, Any], *, size: int | None = None, flat: bool = False
) -> dict[str, Any]:
    """Returns the arguments with which a transformers model keeps the segments of a row apart.

    Call the model as `model(**model_inputs(batch))`, and add no `attention_mask`. transformers
    finds the segments where `position_ids` restart, but only with no mask and no cache. If a row
    has several segments, there are also `seq_idx` and flash attention's cumulative lengths. If
    none has, an `attention_mask` marks any padding. Not every model heeds these arguments, so call
    `check_packing` once.

    Args:
      batch: Tensors or arrays from `CausalLMFeatureConverter`.
      size: As for `cu_seqlens`. With it, every batch has the same keys, shapes and `max_length_q`.
      flat: Whether to lay the rows end to end, for models and kernels that take only one. The
        padding is left out, unless there is a `size`.
    """
    if lacking := [key for key in ("input_ids", "labels", "segment_ids") if key not in batch]:
        raise TextmixError(
            f"model_inputs needs {lacking}, but got {list(batch)}. Use CausalLMFeatureConverter. "
            "For a pair, pass one side, without the prefix of its keys."
        )
    input_ids = torch.as_tensor(batch["input_ids"]).long()
    labels = torch.as_tensor(batch["labels"]).long()
    row_length = input_ids.shape[-1]
    segment_ids = _segment_ids(batch).reshape(input_ids.shape)
    starts = _starts(segment_ids, None)

    if flat:
        is_kept = kept_positions(segment_ids) if size is None else torch.ones_like(starts)
        # A row's first label would now be predicted from the row before.
        labels = labels.masked_fill(starts, NO_LABEL)
        input_ids, labels, segment_ids, starts = (
            values[is_kept].unsqueeze(0) for values in (input_ids, labels, segment_ids, starts)
        )

    columns = torch.arange(starts.shape[-1], device=starts.device)
    segment_starts = (columns * starts).cummax(-1).values
    inputs = {
        "input_ids": input_ids,
        "labels": labels,
        "position_ids": columns - segment_starts,
        "use_cache": False,
    }

    # A model that lacks the kernels to heed the bounds refuses them, but can train without packing.
    is_packed = bool((starts & (segment_ids != 0))[..., 1:].any())
    if not is_packed and size is None:
        is_token = kept_positions(segment_ids)
        if not is_token.all():  # Experts would count the padding in their balancing loss.
            inputs["attention_mask"] = is_token.long()
        return inputs

    edges = _edges(starts, size)
    longest = int(edges.diff().max()) if size is None else row_length
    return inputs | {
        # Convolutions and state-space layers read this,
        "seq_idx": (starts.cumsum(-1) - 1).to(torch.int32),
        # and flash attention these.
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
    }
