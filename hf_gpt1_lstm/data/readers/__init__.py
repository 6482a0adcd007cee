"""One module for each file format. A new table format is a module that returns a `Table`, and one entry here."""

from collections.abc import Callable
from pathlib import Path

from hf_gpt1_lstm.data.columns import ColumnResolver
from hf_gpt1_lstm.data.files import InputFile, get_format_suffix
from hf_gpt1_lstm.data.readers.arrow import read_parquet
from hf_gpt1_lstm.data.readers.delimited import read_delimited
from hf_gpt1_lstm.data.readers.json_records import has_json_prefix, read_json
from hf_gpt1_lstm.data.readers.records import Table
from hf_gpt1_lstm.data.readers.workbooks import read_workbook

TABLE_READERS: dict[str, Callable[[InputFile, ColumnResolver], Table]] = {
    **dict.fromkeys([".csv", ".tsv"], read_delimited),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}


def is_table_name(name: str | Path) -> bool:
    return get_format_suffix(str(name)) in TABLE_READERS


def open_file_table(file: InputFile, resolver: ColumnResolver) -> Table:
    """Read `file` by its suffix. With an unknown suffix, as on standard input, it is JSON or delimited text."""
    read_table = TABLE_READERS.get(file.suffix) or (read_json if has_json_prefix(file) else read_delimited)
    return read_table(file, resolver)
