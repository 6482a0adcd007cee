"""Input over a limit is rejected before it is held in memory. The limits are lowered, so that the files are small."""

import gzip
import io
import sys
import tracemalloc
import zipfile

import openpyxl
import pyarrow.parquet
import pytest

from hf_gpt1_lstm.data import files
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.readers.captions import read_captioned_images
from hf_gpt1_lstm.data.readers.conll import read_sentences
from hf_gpt1_lstm.data.readers.rows import read_rows
from hf_gpt1_lstm.data.sources import read_lines, read_parallel
from hf_gpt1_lstm.errors import InputError

TEXT = FieldSpec("text")
READERS = {
    "rows": lambda data: read_rows(data, [TEXT, FieldSpec("label", "label")]),
    "texts": lambda data: read_rows(data, [TEXT]),
    "lines": lambda data: list(read_lines(data)),
    "sentences": lambda data: read_sentences(data, with_tags=True),
    "pairs": lambda data: read_parallel(data, [FieldSpec("source"), FieldSpec("target")]),
    "captions": read_captioned_images,
}
parametrize_readers = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@pytest.fixture(autouse=True)
def lower_limits(monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_LENGTH", 10_000)
    monkeypatch.setattr(files, "MAX_DOCUMENT_LENGTH", 100_000)
    monkeypatch.setattr(files, "MEGABYTE", 10_000)


def assert_rejected(read, data, message, max_bytes=6_000_000):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


@parametrize_readers
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.jsonl", "a.json"])
def test_readers_reject_overlong_line(tmp_path, read, name):
    (tmp_path / name).write_text('{"text": "' + "x" * 10_000_000)
    assert_rejected(read, tmp_path / name, "longer than the limit")


class EndlessStream(io.RawIOBase):
    bytes_read = 0

    def readable(self):
        return True

    def readinto(self, buffer):
        self.bytes_read += len(buffer)
        assert self.bytes_read < 1_000_000
        buffer[:] = b"x" * len(buffer)
        return len(buffer)


@parametrize_readers
def test_readers_reject_endless_line(monkeypatch, read):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(EndlessStream())))
    assert_rejected(read, "-", "standard input.* longer than the limit")


@parametrize_readers
@pytest.mark.parametrize("name", ["a.txt.gz", "a.csv.gz", "a.json.gz"])
def test_readers_reject_excessive_gzip_ratio(tmp_path, monkeypatch, read, name):
    monkeypatch.setattr(files, "MEGABYTE", 200_000)  # above what gzip reads ahead
    (tmp_path / name).write_bytes(gzip.compress(b"a,1\n" * 250_000) * 40)
    assert_rejected(read, tmp_path / name, "decompresses to over 100 times")


def test_large_gzip_file_of_ordinary_text_is_read(tmp_path):
    lines = [f"line {number * 7919}" for number in range(100_000)]
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    assert list(read_lines(tmp_path / "a.txt.gz")) == lines


def test_workbook_and_parquet_reject_excessive_compression_ratio(tmp_path):
    openpyxl.Workbook().save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", "<si><t>a</t></si>" * 1_000_000)
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.repeat("a", 3_000_000)}), tmp_path / "a.parquet")
    for name in ("a.xlsx", "a.parquet"):
        with pytest.raises(InputError, match="decompresses to over 100 times"):
            read_rows(tmp_path / name, [TEXT])


@parametrize_readers
@pytest.mark.parametrize(("name", "opening"), [("a.json", "["), ("a.jsonl", '{"":')])
def test_readers_reject_deep_nesting(tmp_path, monkeypatch, read, name, opening):
    monkeypatch.setattr(files, "MAX_LINE_LENGTH", 100_000)
    (tmp_path / name).write_text(opening * 20_000)
    assert_rejected(read, tmp_path / name, "nested too deeply")
