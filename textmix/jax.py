"""A `Loader`'s batches as JAX arrays over many processes.

The sharding cuts the batch into equal parts. Processes whose devices hold the same parts read the
same rows. With one device a process, a mesh of 2 x 2, and `PartitionSpec("data")`:

              model 0    model 1
    data 0    process 0  process 1    part 0    ShardInfo(0, 2)
    data 1    process 2  process 3    part 1    ShardInfo(1, 2)
"""

import collections
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.loader import states
from textmix.loader.loader import Loader

try:
    import jax
except ImportError as error:
    raise ImportError("textmix.jax needs JAX. Install it with: pip install jax") from error

__all__ = ["batches", "shard_info"]


class _Layout(NamedTuple):
    """This process's shard, and which of the batch's parts its devices hold."""

    shard: ShardInfo
    parts: tuple[int, ...]

    @property
    def part_count(self) -> int:
        return len(self.parts) * self.shard.num_shards


def _for_rank(sharding: Any, rank: int) -> Any:
    """Returns a sharding without the axes that an array of that rank lacks."""
    return sharding.update(spec=jax.sharding.PartitionSpec(*sharding.spec[:rank]))


def _layout(sharding: Any) -> _Layout:
    if not isinstance(sharding, jax.sharding.NamedSharding):
        raise TextmixError(
            'Expected a sharding such as NamedSharding(mesh, PartitionSpec("data")), '
            f"not {sharding!r:.80}."
        )

    of_rows = _for_rank(sharding, 1)
    row_count = sharding.num_devices  # Any number of parts divides it.
    (part_rows,) = of_rows.shard_shape((row_count,))
    parts_by_process = collections.defaultdict(set)
    for device, (rows,) in of_rows.devices_indices_map((row_count,)).items():
        parts_by_process[device.process_index].add((rows.start or 0) // part_rows)

    if jax.process_index() not in parts_by_process:
        raise TextmixError(f"Process {jax.process_index()} has no device in this sharding's mesh.")

    shards = sorted({tuple(sorted(parts)) for parts in parts_by_process.values()})
    part_count = row_count // part_rows
    if any(len(parts) * len(shards) != part_count for parts in shards):
        raise TextmixError(
            f"Of the batch's {part_count} parts, the processes hold {shards}, which overlap or "
            "differ in size. Shape the mesh so that two processes hold the same rows or none in "
            "common."
        )
    parts = tuple(sorted(parts_by_process[jax.process_index()]))
    return _Layout(ShardInfo(shards.index(parts), len(shards)), parts)


def shard_info(sharding: Any) -> ShardInfo:
    """Returns the `shard_info` for this process's `Loader`: the rows that its devices hold.

    Args:
      sharding: The `NamedSharding` of a batch, whose first axis is the rows.
    """
    return _layout(sharding).shard


def _global_array(sharding: Any, layout: _Layout, rows: Any) -> Any:
    """Returns the array over all devices of which this process has these rows."""
    if not isinstance(rows, np.ndarray) or rows.dtype.kind not in "biuf":
        return rows

    batch_size = len(rows) * layout.shard.num_shards
    if batch_size % layout.part_count:
        raise TextmixError(
            f"The sharding cuts a batch into {layout.part_count} parts, which does not divide the "
            f"batch size of {batch_size}."
        )
    narrowed = rows.astype(jax.dtypes.canonicalize_dtype(rows.dtype), copy=False)
    if rows.dtype.kind in "iu" and narrowed is not rows and not np.array_equal(narrowed, rows):
        raise TextmixError(
            f"A feature of {rows.dtype} has values that JAX would cut to {narrowed.dtype}. Call "
            'jax.config.update("jax_enable_x64", True).'
        )

    part_rows = batch_size // layout.part_count

    def of_device(index: Any) -> np.ndarray:
        part = (index[0].start or 0) // part_rows
        start = layout.parts.index(part) * part_rows
        return narrowed[start : start + part_rows, *index[1:]]

    shape = (batch_size, *rows.shape[1:])
    return jax.make_array_from_callback(shape, _for_rank(sharding, rows.ndim), of_device)


def _exchanged(mesh: Any, own: np.ndarray, select: Callable[[Any], Any]) -> np.ndarray:
    """Returns on every process a selection from an array that has each device's `own` as a row."""
    by_device = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(mesh.axis_names))
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    rows = jax.make_array_from_callback((mesh.size, len(own)), by_device, lambda _: own[None])
    return np.asarray(jax.jit(select, out_shardings=everywhere)(rows).addressable_data(0))


def _compare_processes(loader: Loader, mesh: Any) -> None:
    """Raises on every process of a mesh unless their loaders are at one step of one run."""
    state = loader.get_state()
    text = json.dumps(state).encode()
    digest = hashlib.sha256(f"{state['step']} {state['timeline']}".encode()).digest()
    summary = np.array([len(text), *np.frombuffer(digest, np.int32)], np.int32)
    summaries = _exchanged(mesh, summary, lambda rows: rows)
    differing = np.flatnonzero((summaries[:, 1:] != summaries[0, 1:]).any(axis=1))
    if not len(differing):
        return

    # Whole states are large, so only two processes show theirs, to say how they differ.
    padded = np.frombuffer(text.ljust(summaries[:, 0].max()), np.uint8)
    pair = []
    for device in (0, differing[0]):
        shows_its_own = mesh.devices.flat[device].process_index == jax.process_index()
        shown = _exchanged(mesh, padded * shows_its_own, lambda rows: rows.max(axis=0))
        pair.append(json.loads(shown.tobytes()))
    try:
        states.merged(pair)
    except TextmixError as error:
        raise TextmixError(f"The processes' loaders disagree. {error}") from None


class _Batches(Iterator[dict[str, Any]]):
    """Unlike a generator, it goes on after an error, as its loader does."""

    def __init__(self, loader: Loader, sharding: Any, layout: _Layout):
        self._loader = loader
        self._mesh = sharding.mesh
        self._to_global = functools.partial(_global_array, sharding, layout)
        self._has_peers = not sharding.is_fully_addressable
        self._compared_restores: int | None = None

    def __next__(self) -> dict[str, Any]:
        if self._has_peers and self._compared_restores != self._loader.restore_count:
            _compare_processes(self._loader, self._mesh)
            self._compared_restores = self._loader.restore_count
        return jax.tree.map(self._to_global, next(self._loader))


def batches(loader: Loader, sharding: Any) -> Iterator[dict[str, Any]]:
    """Yields a loader's batches as global arrays. Text stays a NumPy array of this process's rows.

    It takes no batch ahead, so the loader's state is always that after the last one given. At the
    first batch, and at the first after a restore, the processes check together that their loaders
    agree.

    Args:
      loader: One that was made with `shard_info(sharding)`.
      sharding: A `NamedSharding` whose first axis is the rows. It may divide the positions too.
    """
    if not isinstance(loader, Loader):
        raise TextmixError(f"batches needs a textmix.Loader, not {loader!r:.80}.")
    layout = _layout(sharding)
    if loader.shard_info != layout.shard:
        raise TextmixError(
            f"The devices of process {jax.process_index()} hold the rows of {layout.shard}, but "
            f"its Loader has {loader.shard_info}. Make it with "
            "shard_info=textmix.jax.shard_info(sharding)."
        )
    return _Batches(loader, sharding, layout)
