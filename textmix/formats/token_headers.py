"""Tells from its first bytes whether a raw file of ids has a header, or is of another format."""

import dataclasses

import numpy as np

from textmix import files
from textmix.core.errors import TextmixError
from textmix.files import storage

# llm.c's header is 256 int32: a number for the format, a version, the number of ids, and zeros.
_LLMC_BYTES = 1024
_LLMC_TYPES: dict[tuple[int, int], np.dtype] = {
    (20240520, 1): np.dtype("<u2"),
    (20240801, 7): np.dtype("<u4"),
}
_TELLING_OFFSETS = 8  # So many ids do not rise from the end of their own table by chance.

_BESIDE_DATATROVE = ".ds.index", ".ds.metadata", ".ds.loss"
_CONVERT = "Read it with the library that wrote it, and save the ids as .npy or Parquet."
_SIGNATURES = {
    b"MMIDIDX\0\0": ("a Megatron index", "Read it and its .bin file with MegatronDataSource."),
    b"TNTIDX\0\0": ("an index in GPT-NeoX's `lazy` format", "Leave it out of the pattern."),
    b"LITPKDS": ("a packed dataset of Lit-GPT", "Pass offset=24 and its dtype to read its ids."),
    b"PAR1\x15": ("a Parquet file", "Read it with ParquetDataSource or add_token_task."),
    b"ARROW1": ("an Arrow file", "Read it with HuggingFaceDataSource."),
    b"\x89HDF\r\n": ("an HDF5 file", _CONVERT),
    b"PK\x03\x04": ("a zip archive, as torch.save and numpy.savez write", _CONVERT),
}


@dataclasses.dataclass(frozen=True)
class Header:
    """What a header of `size` bytes says: that `count` ids of a type follow."""

    size: int
    dtype: np.dtype
    count: int


def llmc_header(file: files.File, head: bytes) -> Header | None:
    """Returns llm.c's header, if the file starts with one."""
    if len(head) < _LLMC_BYTES:
        return None
    numbers = np.frombuffer(head, "<i4", _LLMC_BYTES // 4)
    magic, version, count = numbers[:3].tolist()
    if (magic, version) in _LLMC_TYPES:
        return Header(_LLMC_BYTES, _LLMC_TYPES[magic, version], count)

    # Its forks choose other first numbers. The count and the zeros still give them away.
    for dtype in _LLMC_TYPES.values():
        fits_size = count > 0 and _LLMC_BYTES + count * dtype.itemsize == file.size
        if fits_size and not numbers[3:].any():
            return Header(_LLMC_BYTES, dtype, count)
    return None


def _shard_format(file: files.File, head: bytes) -> str | None:
    """Names the format of a shard that starts with its number of samples and their offsets.

    All are uint32, and the last offset is the end of the samples:

        LitData   count, offsets, samples
        MDS       count, offsets, a JSON description, samples
    """
    numbers = np.frombuffer(head, "<u4", len(head) // 4)
    if len(numbers) < 3 or not numbers[0]:
        return None
    count = int(numbers[0])
    table_end = 4 * (count + 2)
    if not table_end <= int(numbers[1]) <= file.size:
        return None
    offsets = numbers[1 : count + 2].astype(np.int64)
    if (np.diff(offsets) < 0).any():
        return None

    is_litdata = offsets[0] == table_end
    if is_litdata and count >= _TELLING_OFFSETS:  # A footer may follow its samples.
        return "LitData"
    last_offset = int.from_bytes(storage.read(file, table_end - 4, table_end), "little")
    if last_offset != file.size:
        return None
    return "LitData" if is_litdata else "MDS (Mosaic's streaming format)"


def refuse_other_formats(file: files.File, head: bytes) -> None:
    """Refuses a file whose bytes would pass for ids, though they are a container's."""
    if files.base_name(file.path).endswith(_BESIDE_DATATROVE):
        raise TextmixError(
            f"{file.path} describes a .ds file of datatrove, and holds no ids. Read the folder "
            "with DatatroveDataSource or add_token_task."
        )
    for signature, (name, remedy) in _SIGNATURES.items():
        if head.startswith(signature):
            raise TextmixError(f"{file.path} is {name}, not a raw file of ids. {remedy}")
    if library := _shard_format(file, head):
        raise TextmixError(
            f"{file.path} is a shard of {library}, not a raw file of ids. {_CONVERT}"
        )
