"""The statistics of cached examples. Those of a split are the sum of those of its jobs."""

import dataclasses
from collections.abc import Mapping, Sequence

import pyarrow as pa

from textmix.cache.format import layout
from textmix.core import columns

_TOKEN_BYTES = 2  # Most vocabularies fit 16 bits.


@dataclasses.dataclass
class Counts:
    """The statistics of some examples.

    Attributes:
      stats: What `Task.get_cached_stats` gives.
      id_ranges: The lowest and the highest token of each output feature.
      weights: About how many bytes each feature takes in memory.
      checksum: The sum of the checksums of all tokens' rows.
      records: How many good records the source gave.
    """

    stats: dict[str, int] = dataclasses.field(default_factory=dict)
    id_ranges: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    weights: dict[str, int] = dataclasses.field(default_factory=dict)
    checksum: int = 0
    records: int = 0

    @classmethod
    def of(cls, features: Mapping[str, pa.Array], size: int, outputs: Sequence[str]) -> "Counts":
        """Counts some examples. `outputs` names their output features that hold tokens."""
        counts = cls({"examples": size})
        for key, column in features.items():
            if layout.is_token_type(column.type):
                counts.weights[key] = _TOKEN_BYTES * len(columns.values(column)) + 20 * size
                counts.checksum += int(layout.checksums(column).sum(dtype="u8"))
            else:
                counts.weights[key] = columns.weight(column)

        for key in outputs:
            sizes = columns.sizes(features[key])
            counts.stats[f"{key}_tokens"] = int(sizes.sum())
            counts.stats[f"{key}_max_tokens"] = int(sizes.max(initial=0))
            flat = features[key]
            while pa.types.is_large_list(flat.type):
                flat = columns.values(flat)
            if len(flat):
                tokens = columns.to_numpy(flat)
                counts.id_ranges[key] = [int(tokens.min()), int(tokens.max())]
        return counts

    def add(self, other: "Counts") -> None:
        for key, count in other.stats.items():
            so_far = self.stats.get(key, 0)
            self.stats[key] = max(so_far, count) if key.endswith("_max_tokens") else so_far + count
        self.stats = dict(sorted(self.stats.items()))

        for key, ends in other.id_ranges.items():
            all_ends = ends + self.id_ranges.get(key, [])
            self.id_ranges[key] = [min(all_ends), max(all_ends)]
        for key, weight in other.weights.items():
            self.weights[key] = self.weights.get(key, 0) + weight
        self.checksum = (self.checksum + other.checksum) % (1 << 64)
        self.records += other.records

    @property
    def weight(self) -> int:
        """Features of exactly one size are taken for copies, which share their memory."""
        return sum(set(self.weights.values()))
