"""Headers and leading separators of token files, and files that only look like raw ids."""

import json
import struct

import numpy as np
import pytest

from tests.sources.test_tokens import targets, write_megatron
from textmix import MegatronDataSource, TextmixError, TokenArrayDataSource

E = 50256
IDS = [E, 11, 12, E, 21]


def write_llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())
    return path


def test_a_separator_that_comes_first_starts_each_document(tmp_path, read):
    np.save(tmp_path / "a.npy", IDS)
    source = TokenArrayDataSource(tmp_path / "a.npy", bos_id=E)
    assert targets(read(source)) == [[E, 11, 12], [E, 21]]


@pytest.mark.parametrize(
    "options", [{"eos_id": 1, "bos_id": 2}, {"bos_id": 1, "length": 2}, {"bos_id": "<s>"}]
)
def test_a_file_is_cut_in_one_way(options):
    with pytest.raises(TextmixError, match="one number, as eos_id, bos_id or length"):
        TokenArrayDataSource("a.npy", **options)


@pytest.mark.parametrize(
    "header", [(20240520, 1, "<u2"), (20240801, 7, "<u4"), (20250211, 1, "<u2")]
)
@pytest.mark.parametrize("is_stated", [False, True])
def test_the_header_of_llmc_is_passed_over_and_gives_the_type(
    tmp_path, read, tiny_pieces, header, is_stated
):
    path = write_llmc(tmp_path / "a.bin", IDS * 40, *header)
    options = {"dtype": header[2], "offset": 1024} if is_stated else {}
    documents = targets(read(TokenArrayDataSource(path, bos_id=E, **options)))
    assert documents == [[E, 11, 12], [E, 21]] * 40
    assert targets(read(TokenArrayDataSource(path, length=5, **options))) == [IDS] * 40


def test_a_header_that_contradicts_the_arguments_or_the_size_is_an_error(tmp_path, read):
    path = write_llmc(tmp_path / "a.bin", IDS, 20240801, 7, "<u4")
    with pytest.raises(TextmixError, match=r"holds uint32, not uint16. Leave dtype out"):
        read(TokenArrayDataSource(path, eos_id=E, dtype="uint16"))
    with pytest.raises(TextmixError, match=r"header of 1024 bytes, not 256. Leave offset out"):
        read(TokenArrayDataSource(path, eos_id=E, offset=256))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(TextmixError, match="not those of 5 ids"):
        read(TokenArrayDataSource(path, eos_id=E))


def test_offset_passes_over_any_other_header(tmp_path, read):
    path = tmp_path / "a.bin"
    path.write_bytes(b"LITPKDS" + bytes(17) + np.array(IDS, "<u2").tobytes())
    with pytest.raises(TextmixError, match=r"Lit-GPT.*offset=24"):
        read(TokenArrayDataSource(path, dtype="uint16", length=5))
    assert targets(read(TokenArrayDataSource(path, dtype="uint16", length=5, offset=24))) == [IDS]
    with pytest.raises(TextmixError, match="offset=99 is past it"):
        read(TokenArrayDataSource(path, dtype="uint16", length=5, offset=99))


@pytest.mark.parametrize("count", [1, 3, 2000])
@pytest.mark.parametrize("name", ["LitData", "MDS"])
def test_a_shard_of_another_library_is_named(tmp_path, read, name, count):
    description = json.dumps({"format": "mds"}).encode() if name == "MDS" else b""
    offsets = 4 * (count + 2) + len(description) + 10 * np.arange(count + 1)
    table = np.array([count, *offsets], "<u4").tobytes()
    (tmp_path / "a.bin").write_bytes(table + description + np.array(IDS * count, "<u2").tobytes())
    with pytest.raises(TextmixError, match=rf"a\.bin is a shard of {name}"):
        read(TokenArrayDataSource(tmp_path / "a.bin", dtype="uint16", eos_id=E))


@pytest.mark.parametrize("ids", [[1, 12, 13, 2], [1, 20, 20, 20, 20, 20], list(range(1, 500))])
def test_ids_that_begin_like_a_table_of_offsets_are_read(tmp_path, read, ids):
    np.array(ids, "<u4").tofile(tmp_path / "a.bin")
    source = TokenArrayDataSource(tmp_path / "a.bin", dtype="uint32", length=500)
    assert targets(read(source)) == [ids]


def test_an_index_is_not_read_as_ids(tmp_path, read):
    write_megatron(tmp_path / "a", [[IDS]])
    with pytest.raises(TextmixError, match=r"a\.idx is a Megatron index.*MegatronDataSource"):
        read(TokenArrayDataSource(tmp_path / "a.*", dtype="uint16", eos_id=E))


def test_an_index_that_lists_no_documents_has_one_for_each_sequence(tmp_path, read, tiny_pieces):
    sequences = [[number] * (number % 5) for number in range(60)]
    source = write_megatron(tmp_path / "a", [sequences])
    index = bytearray((tmp_path / "a.idx").read_bytes()[:-8])
    index[26:34] = struct.pack("<Q", 1)
    (tmp_path / "a.idx").write_bytes(index)
    assert targets(read(source)) == sequences
    assert source.num_input_examples("train") == 60


def test_a_lazy_index_is_named_and_its_data_can_be_read_as_advised(tmp_path, read):
    np.array(IDS, "<u2").tofile(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(b"TNTIDX\0\0" + struct.pack("<6Q", 1, 8, 2, 1, 1, 2))
    with pytest.raises(TextmixError, match=r"a\.idx is an index in the `lazy`.*TokenArrayData"):
        read(MegatronDataSource(tmp_path / "a"))
    source = TokenArrayDataSource(tmp_path / "a.bin", dtype="uint16", eos_id=E)
    assert targets(read(source)) == [[E], [11, 12, E], [21]]
