"""Compressed files as tools really write them, and whole files as examples."""

import bz2
import gzip
import io
import itertools
import lzma
import shutil
import tarfile
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import textmix
from textmix import TextFileDataSource, TextLineDataSource, TextmixError
from textmix.files import compression
from textmix.files.compression import zstd

PACK = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": zstd.compress,
}


def with_long_window(data):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(data) + packer.flush()


def tar_of(members, mode="w"):
    with tarfile.open(None, mode, out := io.BytesIO()) as archive:
        for name, content in members.items():
            (header := tarfile.TarInfo(name)).size = len(content or b"")
            header.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            archive.addfile(header, io.BytesIO(content or b""))
    return out.getvalue()


@given(
    st.sampled_from(sorted(PACK)),
    st.lists(st.tuples(st.binary(max_size=40), st.integers(0, 9), st.integers(0, 9)), max_size=4),
    st.integers(1, 50),
    st.integers(1, 50),
)
def test_any_streams_and_padding_give_pieces_of_one_size(name, streams, fetch, size):
    packed = b"".join(PACK[name](data * times) + bytes(zeros) for data, times, zeros in streams)
    whole = b"".join(data * times for data, times, _ in streams)
    parts = [packed[at : at + fetch] for at in range(0, len(packed), fetch)]
    expected = [whole[at : at + size] for at in range(0, len(whole), size)]
    assert list(compression.unpacked(parts, name, size)) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.zst", with_long_window(b"a\nb\n")),
        ("a.zst", b"\x50\x2a\x4d\x18\x02\0\0\0xx" + zstd.compress(b"a\nb\n")),
        ("a.gz", gzip.compress(b"a\nb\n") + bytes(1000)),
        ("a.bz2", bz2.compress(b"a\n") + bz2.compress(b"") + bz2.compress(b"b\n")),
        ("a.xz", lzma.compress(b"a\n") + bytes(8) + lzma.compress(b"b\n")),
    ],
    ids=["long window", "skippable frame", "zeros after gzip", "empty member", "padded xz"],
)
def test_archives_as_tools_write_them_are_read_whole(write, read, name, content):
    assert read(TextLineDataSource(write(content, name))) == ["a", "b"]


@pytest.mark.parametrize("name", PACK)
def test_a_cut_or_damaged_later_stream_is_an_error(write, read, name):
    first, second = PACK[name](b"a\n"), PACK[name](b"b\n" * 99)
    for content in (first + second[:-3], first + b"??" + second[2:]):
        with pytest.raises(TextmixError, match=f"Cannot unpack .* as {name}"):
            read(TextLineDataSource(write(content, f"a.{name}")))


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz"), ("a.tgz", "w:gz")]
)
def test_a_tar_archive_gives_its_files_and_is_no_file_of_lines(write, read, name, mode):
    members = {"./d": None, "./d/a.txt": b"one\ntwo\n", "./d/._a.txt": b"\0\xff", "b": b""}
    files = write(tar_of(members, mode), name)
    assert read(TextFileDataSource(files)) == [
        {"path": f"{files['train']}/d/a.txt", "text": "one\ntwo\n"},
        {"path": f"{files['train']}/b", "text": ""},
    ]
    with pytest.raises(TextmixError, match="TextFileDataSource"):
        read(TextLineDataSource(files))


def test_joined_archives_are_read_whole_and_a_damaged_one_is_refused(write, read):
    first, second = tar_of({"a": b"1", "b": b"2"}), tar_of({"c": b"3"})
    assert [e["text"] for e in read(TextFileDataSource(write(first + second)))] == ["1", "2", "3"]
    for content in (first[:1024], first[:1100], first[:1024] + b"junk" + first[1028:]):
        with pytest.raises(TextmixError, match="is damaged"):
            read(TextFileDataSource(write(content)))


def test_each_file_is_an_example_and_a_binary_one_is_named_or_counted(tmp_path, read, skipped):
    (tmp_path / "a.md").write_bytes("\ufeffé\r\n".encode())
    (tmp_path / "b.md.gz").write_bytes(gzip.compress(b"packed"))
    (tmp_path / "c.md").write_bytes(b"caf\xe9")
    with pytest.raises(TextmixError, match=r"c\.md: the text is not valid utf-8"):
        read(TextFileDataSource(tmp_path / "*"))
    source = TextFileDataSource({"train": tmp_path / "*"}, on_error="skip")
    assert [each["text"] for each in read(source)] == ["é\r\n", "packed"]
    assert (skipped(source), source.num_input_examples("train")) == (1, 2)
    assert read(TextFileDataSource(tmp_path / "c.md", "cp1252"))[0]["text"] == "café"


@pytest.mark.slow
def test_the_order_of_files_does_not_depend_on_their_folder(tmp_path):
    (short := tmp_path / "a").mkdir()
    for number in range(600):
        (short / f"{number}.txt").write_text(f"{number:<2000}")
    long = shutil.copytree(short, tmp_path / ("b" * 200) / ("c" * 200))

    def batches(folder):
        steps = [textmix.preprocessors.template(targets="{text}"), textmix.preprocessors.tokenize]
        features = {"targets": textmix.Feature(textmix.ByteVocabulary(), add_eos=False)}
        task = textmix.Task("files", TextFileDataSource(folder / "*"), features, steps)
        other = textmix.Task("other", TextFileDataSource(short / "0.txt"), features, steps)
        mixture = textmix.Mixture("both", [(task, 1), (other, 255)])
        loader = textmix.Loader(mixture, sequence_length={"targets": 3}, batch_size=8192)
        return [b["targets"].tolist() for b in itertools.islice(loader, 12)], loader.get_state()

    assert batches(short)[0] == batches(long)[0]
