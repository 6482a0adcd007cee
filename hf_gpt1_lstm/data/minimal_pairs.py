"""Minimal pairs: an acceptable sentence and an unacceptable one in each row, as in BLiMP (Warstadt et al. 2020)."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from hf_gpt1_lstm.data.columns import ColumnResolver, FieldSpec
from hf_gpt1_lstm.data.files import InputFile
from hf_gpt1_lstm.data.readers import is_table_name, open_file_table
from hf_gpt1_lstm.data.readers.directories import find_files
from hf_gpt1_lstm.data.readers.records import MAX_TITLE_ROWS
from hf_gpt1_lstm.data.readers.rows import Rows, collect_rows, open_object_table, read_resolved_rows
from hf_gpt1_lstm.data.sources import TEXT_FIELD, DataSource, find_context, is_pipe
from hf_gpt1_lstm.errors import InputError

PAIR_FIELDS = [FieldSpec(f"sentence_{quality}", aliases=(f"{quality}_sentence",)) for quality in ("good", "bad")]


def find_minimal_pairs(source: DataSource) -> Rows | None:
    """The pairs, if `source.columns` or the header names one of their fields. A pipe's header is not read."""
    if source.columns:
        has_pairs = _has_pair_column([source.columns])
    else:
        has_pairs = not is_pipe(source.data) and _has_pair_column(_read_first_records(source))
    return _parse_pairs(read_resolved_rows(source.data, _build_resolver(source))) if has_pairs else None


def find_piped_minimal_pairs(source: DataSource, lines: Iterable[str]) -> Rows | None:
    """The pairs in a pipe that has been read as `lines`, if its first line names one of their fields."""
    if not is_pipe(source.data) or not _has_pair_column(map(_list_identifiers, islice(lines, 1))):
        return None
    resolver = _build_resolver(source)
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "input")).write_text("\n".join(lines), encoding="utf-8")
        file = InputFile("the piped input", path, "utf-8")
        return _parse_pairs(collect_rows(file.name, [open_file_table(file, resolver)], resolver))


def _build_resolver(source: DataSource) -> ColumnResolver:
    return ColumnResolver(PAIR_FIELDS, replace(source.get_options("test"), keep_columns=True))


def _has_pair_column(records: Iterable[Iterable[Any]]) -> bool:
    resolver = ColumnResolver(PAIR_FIELDS)
    return any(resolver.is_column_name(str(name)) for record in records for name in record)


def _read_first_records(source: DataSource) -> list[Any]:
    """Dicts, or lists of cells that may be a header. A file with an unknown suffix may be a large corpus."""
    options = source.get_options("test")
    if table := open_object_table(source.data, options.split):
        return [record for _, record in islice(table.records, 1) if isinstance(record, Mapping)]
    file = find_files(os.fspath(source.data), options)[0]  # type: ignore[arg-type]
    if not is_table_name(file.name):
        return list(map(_list_identifiers, file.read_head(1)))
    table = open_file_table(file, ColumnResolver([TEXT_FIELD, *PAIR_FIELDS]))
    return [record for _, record in islice(table.records, MAX_TITLE_ROWS) if isinstance(record, Mapping | list)]


def _list_identifiers(line: str) -> list[str]:
    return [word for word in re.findall(r"\w+", line) if "_" in word]


def _parse_pairs(rows: Rows) -> Rows:
    """Strip the sentences, and add each row's `context` after them."""
    for name, texts in rows.values.items():
        texts[:] = map(str.strip, texts)  # a leading space would change the first token
        if "" in texts:
            location = rows.format_location(texts.index(""))
            raise InputError(f"{location}: {name} is blank. Complete the row or remove it.")
    used_names = [name for names in rows.columns.values() for name in names]
    rows.values["context"] = list(map(find_context, rows.input_columns, rows.locations, repeat(used_names)))
    return rows
