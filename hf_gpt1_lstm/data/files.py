"""The bytes, text and lines of a file, a pipe or standard input, within the size limits."""

import gzip
import io
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument

MAX_LINE_LENGTH = 10_000_000
MAX_DOCUMENT_LENGTH = 1_000_000_000
MAX_COMPRESSION_RATIO = 100  # of a compressed file; text expands about 3 to 10 times
MEGABYTE = 1_000_000
CHUNK_LENGTH = 65_536
BYTE_ORDER_MARK = "\ufeff"


def path_exists(name: str | os.PathLike) -> bool:
    return bool(name) and os.path.exists(Path(name).expanduser())  # noqa: PTH110 (Path.exists raises on long names)


def get_format_suffix(name: str) -> str:
    """The suffix that identifies the format: ".csv" for "Rows.CSV.gz"."""
    return Path(name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class InputFile:
    name: str
    path: Path | None  # None is standard input
    encoding: str
    selector: str | None = None  # the sheet or split that the user named, as in NAME@SELECTOR
    relative_path: Path | None = None  # within the directory that the user named

    @property
    def suffix(self) -> str:
        return get_format_suffix(self.name)

    @property
    def is_gzip(self) -> bool:
        return self.name.lower().endswith(".gz")

    @contextmanager
    def open_binary(self) -> Iterator[IO[bytes]]:
        opener: Any = gzip.open if self.is_gzip else open
        try:
            if self.path is None:
                yield sys.stdin.buffer
            else:
                with opener(self.path, "rb") as stream:
                    yield stream
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {self.name}: {error}. Check that the file is complete.") from error

    @contextmanager
    def _open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        with self.open_binary() as stream:
            text = io.TextIOWrapper(stream, self.encoding, newline=newline)
            try:
                yield text
            except UnicodeError as error:
                raise self._make_encoding_error() from error
            finally:
                if not text.closed:
                    text.detach()  # or standard input would be closed with it

    def iter_lines(self) -> Iterator[str]:
        """Lines without their terminators: LF or CRLF, and CR only in a file where it outnumbers them."""
        number, remainder = 0, ""
        for chunk in self._read_chunks():
            *lines, remainder = (remainder + chunk).split("\n")
            for number, line in enumerate(lines, number + 1):  # noqa: B020
                # Concatenated files have a byte-order mark each.
                text = line.rstrip("\r").removeprefix(BYTE_ORDER_MARK)
                if number <= 2 and 4 * text.count("\0") > len(text):  # UTF-16 can be valid UTF-8
                    raise self._make_encoding_error()
                if len(text) > MAX_LINE_LENGTH:
                    raise _make_line_length_error(f"{self.name}, line {number}")
                yield text
            if len(remainder) > MAX_LINE_LENGTH + 2:
                raise _make_line_length_error(f"{self.name}, line {number + 1}")

    def _read_chunks(self) -> Iterator[str]:
        """The text with an LF at the end of every line."""
        with self._open_text(newline="\n") as text:
            # A pipe's lines are yielded as they arrive.
            read = text.read if self.path is not None and self.path.is_file() else text.readline
            chunk, last_chunk = read(CHUNK_LENGTH), ""
            is_cr_terminated = len(re.findall(r"\r++(?!\n)", chunk)) > chunk.count("\n")
            decoder = io.IncrementalNewlineDecoder(None, translate=is_cr_terminated)
            while chunk:
                yield decoder.decode(chunk)
                chunk, last_chunk = read(CHUNK_LENGTH), chunk
            if last_chunk.rpartition("\n")[2].removeprefix(BYTE_ORDER_MARK):
                yield "\n"

    def read_head(self, count: int) -> list[str]:
        """The first lines that are not blank."""
        return list(islice(filter(str.strip, self.iter_lines()), count))

    def read_prefix(self, length: int = MEGABYTE) -> str:
        with self._open_text() as text:
            return text.read(length).removeprefix(BYTE_ORDER_MARK)

    def read_text(self) -> str:
        """All the text, for a format that cannot be streamed. Its length is checked before it is loaded."""
        length = 0
        with self._open_text() as text:
            while chunk := text.read(MEGABYTE):
                if (length := length + len(chunk)) > MAX_DOCUMENT_LENGTH:
                    raise InputError(
                        f"{self.name} cannot be streamed, and is longer than the limit of {MAX_DOCUMENT_LENGTH:,} "
                        "characters. Save it as JSON Lines, or as a directory of smaller files."
                    )
        return self.read_prefix(length)

    @contextmanager
    def buffer_pipe(self) -> Iterator[InputFile]:
        """Yield the file, or a temporary copy of a pipe, since inferring a table's layout takes several passes."""
        if self.path is not None and self.path.is_file():
            yield self
            return
        with tempfile.TemporaryDirectory() as directory:
            buffer_path = Path(directory, "input")
            with replace(self, name="the input").open_binary() as source, buffer_path.open("wb") as target:
                size = 4 * (MAX_LINE_LENGTH + 1)  # a character takes up to four bytes
                for chunk in iter(partial(source.read, size), b""):
                    if len(chunk) == size and b"\n" not in chunk and b"\r" not in chunk:  # it may never end
                        raise _make_line_length_error(f"A line of {self.name}")
                    target.write(chunk)
            yield replace(self, path=buffer_path)

    def _make_encoding_error(self) -> InputError:
        return InputError(
            f"{self.name} is not {self.encoding} text. If it is text in another encoding, specify it, as in "
            f"{format_argument('encoding', 'gbk')} (or utf-16, utf-16-le, cp1252). "
            "Otherwise save it as CSV or plain text."
        )


def _make_line_length_error(location: str) -> InputError:
    return InputError(
        f"{location} is longer than the limit of {MAX_LINE_LENGTH:,} characters. Break it into shorter lines, "
        "for example with `fold -s`. A JSON document may be longer if it is a .json file."
    )


def check_compression_ratio(file: InputFile, uncompressed_size: int, compressed_size: int) -> None:
    """Raise `InputError` if `uncompressed_size` exceeds `MAX_COMPRESSION_RATIO * compressed_size`."""
    if uncompressed_size > MAX_COMPRESSION_RATIO * max(compressed_size, MEGABYTE):
        raise InputError(
            f"{file.name} decompresses to over {MAX_COMPRESSION_RATIO} times its size, which is the limit. "
            "If the content is intended, save it as uncompressed text."
        )


def check_gzip(file: InputFile) -> InputFile:
    """Check the compression ratio of the first megabyte, since a gzip file does not store its full size."""
    if file.is_gzip and file.path is not None and file.path.is_file():
        with file.open_binary() as stream:
            while os.lseek(stream.fileno(), 0, os.SEEK_CUR) < MEGABYTE and stream.read(MEGABYTE):
                check_compression_ratio(file, stream.tell(), MEGABYTE)
    return file
