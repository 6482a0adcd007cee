"""Result records written to a file, in the format of its suffix."""

import base64
import gzip
import json
import math
import os
import pickle
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hf_gpt1_lstm.data.cells import NUMBER_PATTERN
from hf_gpt1_lstm.data.files import get_format_suffix
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.files import write_atomically

DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Spreadsheets evaluate a cell that starts like this, quoted or not. A sign or a dash without an operand stays text.
FORMULA_START = re.compile(r"[\t\r]|\s*([=＝@＠]\s*\S|[-－+＋]++\s*\S)")


def is_table_path(path: str | os.PathLike) -> bool:
    return get_format_suffix(Path(path).name) in DELIMITERS


def write_records(records: Iterable[dict], path: str | os.PathLike) -> None:
    """Write CSV, TSV, a JSON array or JSON Lines in bounded memory. Only a complete file replaces an existing one."""
    output_path = Path(path).expanduser()
    suffix = get_format_suffix(output_path.name)
    if suffix in (".xlsx", ".xls", ".parquet"):
        raise InputError(f"Cannot write {path} as {suffix}. Name a .csv, .tsv, .json or .jsonl file.")
    is_stream = output_path.exists() and not output_path.is_file()  # a pipe or device cannot be replaced
    opener: Any = gzip.open if output_path.name.lower().endswith(".gz") else open
    try:
        with (
            nullcontext(output_path) if is_stream else write_atomically(output_path.resolve()) as temporary_path,
            opener(temporary_path, "wt", encoding="utf-8", errors="backslashreplace", newline="") as stream,
        ):
            if output_path.is_file():
                shutil.copymode(output_path, temporary_path)
            stream.writelines(_format_records(records, suffix))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def _format_records(records: Iterable[dict], suffix: str) -> Iterator[str]:
    if suffix in DELIMITERS:
        yield from _format_table(records, DELIMITERS[suffix])
    elif suffix == ".json":
        yield "["
        for index, record in enumerate(records):
            yield (",\n" if index else "\n") + format_json_line(record)
        yield "\n]\n"
    else:
        for record in records:
            yield format_json_line(record) + "\n"


def _format_table(records: Iterable[dict], delimiter: str) -> Iterator[str]:
    """The first line depends on every record, so the formatted rows are buffered in a temporary file."""
    header: dict[str, None] = {}
    row_count, is_ascii = 0, True
    with tempfile.TemporaryFile() as buffer:
        for record in records:
            cells = {name: _format_cell(value, delimiter) for name, value in record.items()}
            pickle.dump(cells, buffer)
            header |= dict.fromkeys(cells)
            row_count += 1
            is_ascii = is_ascii and "".join(cells.values()).isascii()
        if not row_count:
            return
        header_line = delimiter.join(_format_cell(name, delimiter) for name in header)
        # Excel needs a byte-order mark to decode UTF-8. Other readers may keep it in the first column's name.
        yield "\ufeff" * (not (is_ascii and header_line.isascii())) + header_line + "\n"
        buffer.seek(0)
        for _ in range(row_count):
            cells = pickle.load(buffer)
            yield (delimiter.join(cells.get(name, "") for name in header) or '""') + "\n"


def _format_cell(value: Any, delimiter: str) -> str:
    value = _to_json_value(value)
    text = format_json_line(value) if isinstance(value, dict | list) else "" if value is None else str(value)
    if isinstance(value, str) and FORMULA_START.match(text) and not NUMBER_PATTERN.fullmatch(text):
        text = "'" + text  # marks it as text
    # Spreadsheets in many locales split CSV at semicolons, where a new cell could start a formula.
    needs_quotes = re.search('["\t\r\n]' if delimiter == "\t" else '[",;\t\r\n]', text)
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def format_json_line(value: Any) -> str:
    """Keep non-ASCII text readable, but escape U+0085 and U+2028, which some programs treat as line breaks."""
    text = json.dumps(_to_json_value(value), ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _to_json_value(value: Any) -> Any:
    """NaN and infinity become null, bytes Base64, and an input column's other types, such as dates, strings."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case str() | int() | None:
            return value
        case Mapping():
            return {str(key): _to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_to_json_value, value))
        case bytes():
            return base64.b64encode(value).decode()
        case _:
            return str(value)
