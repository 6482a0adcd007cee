"""`predict` and `score` get each row's own columns, and a directory's file names."""

import csv
import json
import uuid

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from hf_gpt1_lstm.data.columns import FieldSpec, ReadOptions
from hf_gpt1_lstm.data.readers.conll import read_sentences
from hf_gpt1_lstm.data.readers.rows import read_rows
from hf_gpt1_lstm.data.sources import DataSource, TextRow, read_lines, read_text_rows
from hf_gpt1_lstm.errors import InputError

TEXT, LABEL = FieldSpec("text"), FieldSpec("label", "label")
RECORDS = [{"id": 7, "text": "a", "meta": {"sizes": [1.5]}}, {"id": 8, "text": "b", "meta": {"sizes": []}}]


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write_file


def read_columns(data, field=TEXT, columns=None):
    source = DataSource(data, columns, keep_columns=True)
    return read_rows(data, [field], source.get_options("test")).input_columns


def test_records_keep_types_and_nesting(write_file, tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.to_parquet(tmp_path / "a.parquet")
    for data in (
        RECORDS,
        dataset,
        pd.DataFrame(RECORDS),
        tmp_path / "a.parquet",
        write_file("a.json", json.dumps(RECORDS)),
    ):
        assert json.dumps(read_columns(data)) == json.dumps(RECORDS)
        assert [row.columns for row in read_text_rows(DataSource(data), None)] == RECORDS
    assert read_rows(RECORDS, [TEXT], ReadOptions(keep_columns=True)).select([1]).input_columns == RECORDS[1:]
    assert read_columns(["a", ("b", 1)]) == [{}, {}]
    assert read_columns([{"text": "a"}, [{"text": "b"}]]) == [{"text": "a"}, {}]


@pytest.mark.parametrize(
    ("name", "content", "columns", "expected"),
    [
        (
            "a.csv",
            "2020,Text,,x,x,\n007,a,b,c,d,\n",
            None,
            {"2020": "007", "Text": "a", "3": "b", "x": "c", "x_5": "d"},
        ),
        ("a.csv", "text,note\na\n", None, {"text": "a", "note": ""}),
        ("a.tsv", "1\tSome text.\n", {"text": 2}, {"1": "1", "text": "Some text."}),
        ("a.txt", "a line\n", None, {"text": "a line"}),
        ("a.txt", "__label__x a line\n", None, {"label": "x", "text": "a line"}),
    ],
)
def test_file_columns_are_named(write_file, name, content, columns, expected):
    assert read_columns(write_file(name, content), columns=columns) == [expected]


def test_conll_keeps_its_columns(write_file):
    rows = read_sentences(
        write_file("a.conll", "Ada\tB-PER\nwins\tO\n"), ReadOptions(keep_columns=True), with_tags=False
    )
    assert rows.input_columns == [{"tokens": ["Ada", "wins"], "2": ["B-PER", "O"]}]


def test_directory_has_a_row_for_each_document(write_file, tmp_path):
    for name in ("README.md", "LICENSE", "run/.gpt1-lstm.lock", "run/metrics.jsonl", "m/model.onnx", "m/config.json"):
        write_file(name, "{}")
    write_file("old/run.json", '{"writer": "hf-gpt1-lstm"}')
    write_file("a.txt", "one\r\ntwo\r\n")
    write_file("more/b.txt", "three")
    assert read_columns(tmp_path) == [{"file": "a.txt", "text": "one\ntwo"}, {"file": "more/b.txt", "text": "three"}]
    lines = read_columns(tmp_path, FieldSpec("text", is_line=True))
    assert [tuple(line.values()) for line in lines] == [("a.txt", "one"), ("a.txt", "two"), ("more/b.txt", "three")]
    assert [row.columns for row in read_text_rows(DataSource(tmp_path), None)] == lines


def test_subdirectories_are_classes(write_file, tmp_path):
    for name in ("train/neg/1.txt", "train/pos/1.txt", "train/unsup/1.txt", "train/urls.txt", "test/pos/1.txt"):
        write_file(name, "one\ntwo")
    assert read_rows(tmp_path, [TEXT, LABEL]).values == {"text": ["one\ntwo"] * 4, "label": ["neg", "pos", None, None]}


def test_read_text_rows_returns_context_column(write_file):
    path = write_file("a.csv", "Context,before,text\nx,y,a\n")
    columns = {"Context": "x", "before": "y", "text": "a"}
    assert list(read_text_rows(DataSource(path), None)) == [TextRow("a", "x", columns)]
    assert list(read_text_rows(DataSource(path, {"context": "before"}), None)) == [TextRow("a", "y", columns)]
    assert list(read_text_rows(DataSource(pd.Series(["a"])), None)) == [TextRow("a")]
    with pytest.raises(InputError, match="field 'label'"):
        read_text_rows(DataSource(path, {"label": "x"}), None)


@pytest.mark.parametrize("lines", ["Great|bad film|ok film", "Great|bad|bad|ok|ok", "Great|7|8", "Great|so so|text|ok"])
def test_one_column_without_a_header_is_not_truncated(write_file, lines):
    with pytest.raises(InputError, match="may be a header or data"):
        list(read_lines(write_file("a.csv", lines.replace("|", "\n"))))


@pytest.mark.parametrize("terminator", ["\n", "\r\n", "\r\r\n"])
def test_single_carriage_return_stays_in_its_row(write_file, terminator):
    for name, lines in {"a.txt": ["a\rb", "c"], "a.csv": ["id,text", "1,a\rb", '2,"c"']}.items():
        assert list(read_lines(write_file(name, terminator.join([*lines, ""])))) == ["a\rb", "c"]


def test_long_cell_leaves_csv_module_unchanged(write_file):
    text = "x" * (csv.field_size_limit() + 1)
    assert list(read_lines(write_file("a.csv", f'text\n"{text}"\n'))) == [text]
    assert csv.field_size_limit() < len(text)


def test_brackets_in_json_strings_are_not_nesting(write_file):
    texts = ['\\"[' * 200, "\\", "{" * 200]
    assert list(read_lines(write_file("a.json", json.dumps(texts)))) == texts


def test_parquet_keeps_columns_of_any_type(tmp_path):
    columns = {
        "text": ["a"],
        "pairs": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "key": pa.array([bytes(16)], pa.uuid()),
        "time": pa.array([2**50], pa.timestamp("ms")),
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    (row,) = read_columns(tmp_path / "a.parquet")
    assert (list(row), row["pairs"], row["key"]) == (list(columns), [("k", 1)], uuid.UUID(int=0))


def test_workbook_decodes_escapes_and_rejects_unevaluated_formulas(tmp_path):
    book = openpyxl.Workbook()
    for row in [["text", "label"], ["a_x0009_b _x005F_x0041_ _xD83D__xDE00_", "=1+1"]]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read_rows(tmp_path / "a.xlsx", [TEXT]).values["text"] == ["a\tb _x0041_ 😀"]
    with pytest.raises(InputError, match=r"row 2: column 'label' holds the formula '=1\+1' without a saved value"):
        read_rows(tmp_path / "a.xlsx", [TEXT, LABEL])


@pytest.mark.parametrize(
    ("name", "content"), [("out.csv", "text,prediction\na,x\n"), ("out.jsonl", '{"text": "a", "logprob": -1}\n')]
)
def test_result_file_in_directory_is_rejected(write_file, tmp_path, name, content):
    write_file("a.csv", "text\na\n")
    assert list(read_lines(write_file(name, content))) == ["a"]
    for read in (lambda: list(read_lines(tmp_path)), lambda: read_rows(tmp_path, [TEXT])):
        with pytest.raises(InputError, match=f"{name} has the column .* may be an output"):
            read()
