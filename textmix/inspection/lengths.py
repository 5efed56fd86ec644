"""Sums up one feature over the samples of one task or of many."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from textmix.inspection.measuring import Tokens

_BINS = 32  # Up to the cut-off. As many follow it, and then one for all that is longer.


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def summary(samples: Sequence[tuple[Tokens, float]], limit: int) -> dict[str, Any] | None:
    """Describes samples, each with its share of the examples. Without an example, gives None."""
    samples = [(each, share) for each, share in samples if share and len(each.lengths)]
    if not samples:
        return None
    lengths = np.concatenate([each.untrimmed for each, _ in samples])
    weights = np.concatenate([np.full(len(t.untrimmed), s / len(t.untrimmed)) for t, s in samples])
    weights /= weights.sum()
    median, p95 = np.quantile(lengths, [0.5, 0.95], weights=weights, method="inverted_cdf")
    bins = min(limit, _BINS)
    chosen = np.clip((lengths * bins - 1) // limit, 0, 2 * bins)
    scaled = [(each, share / len(each.lengths)) for each, share in samples]
    kept = sum(each.lengths.sum() * scale for each, scale in scaled)
    cut = sum(each.cut * scale for each, scale in scaled)
    unknown = [each.unknown * scale for each, scale in scaled if each.unknown is not None]
    return {
        "limit": limit,
        "median": int(median),
        "p95": int(p95),
        "longest": int(lengths.max()),
        "too_long": float(weights[lengths > limit].sum()),
        "tokens_cut": ratio(cut, cut + kept),
        "unknown": ratio(sum(unknown), kept) if unknown else None,
        "histogram": np.bincount(chosen, weights, 2 * bins + 1).round(6).tolist(),
    }
