"""Every reader returns the same values for each format, encoding and delimiter."""

import csv
import io
import json
import sys

import datasets
import openpyxl
import pandas as pd
import pyarrow
import pytest
from PIL import Image

from hf_gpt1_lstm.data.columns import FieldSpec, ReadOptions
from hf_gpt1_lstm.data.labels import infer_labels
from hf_gpt1_lstm.data.readers import conll
from hf_gpt1_lstm.data.readers.captions import read_captioned_images
from hf_gpt1_lstm.data.readers.conll import read_sentences
from hf_gpt1_lstm.data.readers.rows import read_rows
from hf_gpt1_lstm.data.sources import read_lines, read_parallel
from hf_gpt1_lstm.data.writers import format_json_line, write_records
from hf_gpt1_lstm.errors import InputError

TEXT = FieldSpec("text")
CLASSIFICATION_FIELDS, PAIR_FIELDS = [TEXT, FieldSpec("label", "label")], [FieldSpec("source"), FieldSpec("target")]
TEXTS = ["NA", "null", "007", "1e3", 'He said "hi", twice; 好', "two\nlines", "a\u2028b\x85c"]

# For each reader: the header, a row from a text, and the texts from a file.
READERS = {
    "rows": (
        ["text", "label"],
        lambda t: [t, "1"],
        lambda p, **o: read_rows(p, CLASSIFICATION_FIELDS, ReadOptions(**o)).values["text"],
    ),
    "lines": (["id", "text"], lambda t: ["1", t], lambda p, **o: list(read_lines(p, ReadOptions(**o)))),
    "pairs": (
        ["source", "target"],
        lambda t: ["x", t],
        lambda p, **o: read_parallel(p, PAIR_FIELDS, ReadOptions(**o)).values["target"],
    ),
    "sentences": (
        ["tokens", "tags"],
        lambda t: [json.dumps([t], ensure_ascii=False), '["O"]'],
        lambda p, **o: [word for (word,) in read_sentences(p, ReadOptions(**o), with_tags=True).values["tokens"]],
    ),
    "captions": (
        ["image", "caption"],
        lambda t: ["a.png", t],
        lambda p, **o: read_captioned_images(p, ReadOptions(**o)).captions[0],
    ),
}


def write_table(
    directory,
    name,
    header,
    rows,
    *,
    encoding="utf-8",
    byte_order_mark="",
    delimiter=",",
    end="\n",
    has_title_and_blank_rows=False,
):
    path = directory / name
    table = [header, *rows]
    if has_title_and_blank_rows:
        table = [["My data"], [], [f" {cell.upper()} " for cell in header], rows[0], ["", ""], [], *rows[1:], []]
    if path.suffix.lower() == ".xlsx":
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(path)
        return path
    text = io.StringIO()
    records = [dict(zip(header, row, strict=True)) for row in rows]
    if path.suffix.lower() == ".jsonl":
        text.writelines(json.dumps(record, ensure_ascii=False) + "\n\n" for record in records)
    elif path.suffix.lower() == ".json":
        json.dump(records, text, ensure_ascii=False, indent=1)
    else:
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(table)
    path.write_bytes((byte_order_mark + text.getvalue().replace("\n", end)).encode(encoding))
    return path


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("name", "save_options"),
    [
        ("a.csv", {}),
        ("a.CSV", {"byte_order_mark": "\ufeff", "end": "\r\n", "has_title_and_blank_rows": True}),
        ("a.csv", {"delimiter": ";", "has_title_and_blank_rows": True}),
        ("a.csv", {"delimiter": "\t"}),
        ("a.TSV", {"delimiter": "\t", "end": "\r\n", "has_title_and_blank_rows": True}),
        ("a.XLSX", {"has_title_and_blank_rows": True}),
        ("a.JSONL", {"byte_order_mark": "\ufeff", "end": "\r\n"}),
        ("a.JSON", {"byte_order_mark": "\ufeff", "end": "\r\n"}),
        ("a.csv", {"encoding": "utf-16"}),
        ("a.csv", {"encoding": "gb18030"}),
        ("a.json", {"encoding": "utf-16-le", "byte_order_mark": "\ufeff"}),
        ("a.jsonl", {"encoding": "gb18030", "byte_order_mark": "\ufeff"}),
    ],
)
def test_readers_ignore_format_and_encoding(tmp_path, reader, name, save_options):
    header, make_row, read = READERS[reader]
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    path = write_table(tmp_path, name, header, list(map(make_row, TEXTS)), **save_options)
    expected = [" ".join(text.split()) for text in TEXTS] if reader == "captions" else TEXTS
    assert read(path, encoding=save_options.get("encoding", "utf-8")) == expected
    if "encoding" in save_options:
        with pytest.raises(InputError, match=f"{name} is not utf-8.*encoding="):
            read(path)


def test_concatenated_files_drop_each_byte_order_mark(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"text": "a"}\n'.encode("utf-8-sig") * 2)
    assert list(read_lines(tmp_path / "a.jsonl")) == ["a", "a"]


def test_plain_lines_are_stripped(tmp_path):
    (tmp_path / "a.txt").write_text(" one \n  \ntwo")
    assert read_rows(tmp_path / "a.txt", [TEXT]).values["text"] == ["one", "", "two"]


def test_windows_metadata_files_are_skipped(tmp_path):
    for name in ("a.txt", "desktop.ini", "Thumbs.db"):
        (tmp_path / name).write_text(name)
    assert list(read_lines(tmp_path)) == ["a.txt"]


def test_flickr_reader_unquotes_captions(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "a.token.txt").write_text('a.png#0\tRed\na.png#1\t"A ""red"" one"\n')
    assert read_captioned_images(tmp_path / "a.token.txt").captions == [["Red", 'A "red" one']]


def test_workbook_ignores_carriage_returns_and_formatted_cells(tmp_path):
    book = openpyxl.Workbook()
    for row in [["text"], ["two_x000D_\nlines"]]:
        book.active.append(row)
    book.active["XFD1"].number_format = "0.0"
    book.save(tmp_path / "a.xlsx")
    assert read_rows(tmp_path / "a.xlsx", [TEXT]).values["text"] == ["two\nlines"]
    with pytest.raises(InputError, match="from 1 to 1"):
        read_rows(tmp_path / "a.xlsx", CLASSIFICATION_FIELDS)


def test_filtered_data_frame_keeps_missing_text(tmp_path):
    frame = pd.DataFrame({"text": ["gone", "a", None]}, dtype="string")[1:]
    frame.to_json(tmp_path / "a.json")
    for data in (tmp_path / "a.json", frame, frame["text"]):
        assert read_rows(data, [TEXT]).values["text"] == ["a", ""]


def test_unsupported_table_type_is_rejected():
    with pytest.raises(InputError, match="of type Table"):
        read_rows(pyarrow.table({"text": ["a", "b"]}), [TEXT])


def test_labels_in_scientific_notation_are_integers():
    labels = ["1.000000000000000000e+00", "0E+00", "1.2E+01", "1e3", "1.5E+00"]
    assert read_rows([("a", x) for x in labels], CLASSIFICATION_FIELDS).values["label"] == [
        "1",
        "0",
        "12",
        "1e3",
        "1.5E+00",
    ]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["good", "bad", "#N/A"], "item 3.*formula error"), (["987", "12.5", "1,250"], "item 3.*decimals or thousands")],
)
def test_formula_errors_and_thousands_separators_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        infer_labels(read_rows([("a", x) for x in labels], CLASSIFICATION_FIELDS), None, may_be_scores=True)


def test_decimal_comma_with_three_digits_is_parsed():
    rows = read_rows([("a", x) for x in ["5,000", "3,800", "1,250"]], CLASSIFICATION_FIELDS)
    assert infer_labels(rows, None, may_be_scores=True).encode(rows) == [5, 3.8, 1.25]


def test_translation_column_is_read_from_single_pass_input(monkeypatch):
    rows = [{"translation": {"de": str(number), "en": "x"}} for number in range(1500)]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(map(json.dumps, rows)).encode())))
    for data in (iter(rows), "-"):
        assert read_parallel(data, PAIR_FIELDS).values["source"] == list(map(str, range(1500)))


def test_error_location_names_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"tokens": ["a"], "tags": []}\n')))
    with pytest.raises(InputError, match="at standard input, item 1"):
        read_sentences("-", with_tags=True)


def test_dataset_formats_and_transforms_are_applied(tmp_path):
    features = datasets.Features(text=datasets.Json(), label=datasets.ClassLabel(names=["no", "yes"]))
    mixed = datasets.Dataset.from_dict({"text": ["a", ["b", "c"]], "label": [1, 0]}, features)
    mixed.to_parquet(tmp_path / "a.parquet")
    for data in (mixed, mixed.with_format("numpy"), mixed.to_iterable_dataset(), tmp_path / "a.parquet"):
        assert read_rows(data, CLASSIFICATION_FIELDS).values == {"text": ["a", "b c"], "label": ["yes", "no"]}

    plain = datasets.Dataset.from_dict({"text": ["a", "b"]})
    upper = plain.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    mapped = plain.to_iterable_dataset().map(lambda row: {"text": row["text"].upper(), "other": object()})
    for data in (upper, mapped):
        assert list(read_lines(data)) == ["A", "B"]
    assert list(read_lines(plain.select([1, 0]))) == list(read_lines(plain["text"]))[::-1] == ["b", "a"]


def test_nested_class_label_keeps_names():
    features = datasets.Features(text=datasets.Value("string"), gold={"kind": datasets.ClassLabel(names=["no", "yes"])})
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "gold": [{"kind": 1}, {"kind": -1}]}, features)
    assert read_rows(data, CLASSIFICATION_FIELDS, ReadOptions(columns={"label": "gold.kind"})).values["label"] == [
        "yes",
        None,
    ]


def test_hub_dataset_loads_once_and_matches_split_aliases(monkeypatch):
    row = {"tokens": ["a"], "tags": ["O"], "translation": {"de": "a", "en": "b"}}
    splits, calls = {"train": [row], "dev": [row, row]}, []

    def load_dataset(path, **_):
        calls.append(path)
        return datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert len(read_sentences("hf://datasets/owner/set", ReadOptions(split="validation"), with_tags=True)) == 2
    assert len(read_parallel("hf://datasets/owner/set", PAIR_FIELDS)) == 1
    assert len(calls) == 2
    del splits["dev"]
    with pytest.raises(InputError, match="no split 'test', only 'train'"):
        read_parallel("hf://datasets/owner/set", PAIR_FIELDS, ReadOptions(split="test"))


def test_hub_error_includes_cause(monkeypatch):
    def load_dataset(**_):
        raise datasets.exceptions.DatasetGenerationError("An error occurred") from ValueError("bad row 7")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(InputError, match="bad row 7"):
        read_rows("hf://datasets/owner/set", CLASSIFICATION_FIELDS)


def test_format_json_line_escapes_unicode_line_breaks():
    text = "好\u2028\x85\x0c\udcff"
    (line,) = format_json_line({"text": text, "perplexity": float("inf")}).encode().decode().splitlines()
    assert "好" in line and json.loads(line) == {"text": text, "perplexity": None}


def test_write_records_rejects_xlsx_suffix(tmp_path):
    with pytest.raises(InputError, match=r"Name a \.csv"):
        write_records([{"a": 1}], tmp_path / "a.xlsx")
    assert not list(tmp_path.iterdir())


def test_conll_is_read_past_layout_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(conll, "SAMPLE_LINES", 4)
    (tmp_path / "a.txt").write_text("word tag\n" + "a X\nb Y\n\n" * 5 + "c Z")
    rows = read_sentences(tmp_path / "a.txt", with_tags=True)
    assert rows.values == {"tokens": [["a", "b"]] * 5 + [["c"]], "tags": [["X", "Y"]] * 5 + [["Z"]]}


@pytest.mark.parametrize(
    "document", [{"tokens": ["a", "b"], "tags": ["X", "Y"]}, {"tokens": [["a", "b"]], "tags": [["X", "Y"]]}]
)
def test_json_object_with_one_sentence_is_one_row(tmp_path, document):
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert read_sentences(tmp_path / "a.json", with_tags=True).values == {"tokens": [["a", "b"]], "tags": [["X", "Y"]]}
