import csv
import gzip
import io
import json
import os
import subprocess
import sys

import datasets
import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hf_gpt1_lstm.data.columns import FieldSpec, ReadOptions
from hf_gpt1_lstm.data.readers.rows import read_rows
from hf_gpt1_lstm.errors import InputError

TEXT = FieldSpec("text", aliases=("sentence", "question"))
LABEL = FieldSpec("label", "label", ("answerKey",))
CLASSIFICATION_FIELDS = [TEXT, LABEL]
PAIR_FIELDS = [FieldSpec("source"), FieldSpec("target")]
CHOICE_FIELDS = [
    FieldSpec("context", aliases=("question.stem", "question")),
    FieldSpec("choices", "texts", ("question.choices.text", "choices.text", ("A", "B", "C"))),
    LABEL,
]
EXPECTED = {"text": ["Good, really", "NA"], "label": ["1", "0"]}


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        content = content.encode() if isinstance(content, str) else content
        path.write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
        return path

    return write_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"Good, really",1\nNA,0'),
        ("a.CSV.GZ", '\ufefftext,label\r\n"Good, really",1\r\nNA,0\r\n'),
        ("a.csv", 'text,label\r"Good, really",1\rNA,0\r'),
        ("a.csv", "text;label\nGood, really;1,0\nNA;0,0\n"),
        ("a.csv", "sep=;\ntext;label\nGood, really;1\nNA;0\n"),
        ("a.csv", "text\tlabel\nGood, really\t1\nNA\t0\n"),
        ("a.csv", 'Reviews, May\n\n Label , TEXT ,\n 1.0, "Good, really",\n,,\n0,NA,\n'),
        ("a.csv", 'text,label\n"Good, really",1\ntext,label\nNA,0\n'),
        ("a.tsv", '"text"\t"label"\n"Good, really"\t"1"\n"NA"\t"0"\n'),
        ("a.txt", "sentence\tlabel\nGood, really\t1\nNA\t0\n"),
        ("a.jsonl", '{"text": "Good, really", "label": 1.0}\n\n{"label": " 0 ", "text": "NA"}\n'),
        ("a.json", '{"text": "Good, really", "label": 1}\n{"text": "NA", "label": 0}'),
        ("a.jsonl", '[\n{"text": "Good, really", "label": 1},\n{"text": "NA", "label": 0}\n]'),
        ("a.json", '{"v": 1, "data": [{"text": "Good, really", "label": 1}, {"text": "NA", "label": 0}]}'),
        ("a.json", '{"text": ["Good, really", "NA"], "label": [1, 0]}'),
        ("a.json", '{"text": {"0": "Good, really", "1": "NA"}, "label": {"0": 1, "1": 0}}'),
    ],
)
def test_read_rows_ignores_formatting_differences(write_file, name, content):
    assert read_rows(write_file(name, content), CLASSIFICATION_FIELDS).values == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Good, really",1\nNA,0\n',
        "text;label\nGood, really;1\nNA;0\n",
        "text\tlabel\nGood, really\t1\nNA\t0\n",
        '{"text": "Good, really", "label": 1}\n{"text": "NA", "label": 0}\n',
    ],
)
@pytest.mark.parametrize("fields", [CLASSIFICATION_FIELDS, [TEXT]])
def test_read_rows_detects_tables_on_standard_input(monkeypatch, content, fields):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert read_rows("-", fields).values == {field.name: EXPECTED[field.name] for field in fields}


def test_read_rows_skips_cover_sheet_and_title(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About these reviews"])
    sheet = book.create_sheet()
    for row in [["Reviews"], [], ["Text", "Label"], ["Good, really", 1.0], ["NA", 0]]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    rows = read_rows(tmp_path / "a.xlsx", CLASSIFICATION_FIELDS)
    assert rows.values == EXPECTED
    assert rows.format_location(1).endswith("a.xlsx, row 5")


def test_read_rows_does_not_convert_text(write_file):
    texts = ["NA", "null", "007", "1e3", "1.10", "text", "a\u2028b\x0cc"]
    path = write_file("a.csv", "text,label\n" + "".join(f"{text},x\n" for text in texts))
    assert read_rows(path, CLASSIFICATION_FIELDS).values["text"] == read_rows(path, [TEXT]).values["text"] == texts
    assert read_rows(write_file("a.jsonl", '{"text": 1e3}'), [TEXT]).values["text"] == ["1e3"]


@pytest.mark.parametrize(
    "texts",
    [['" Opens', "middle", 'closes "'], ['"Whole"', 'he said "hi"'], ['"Yes" he said', "no"], ['"never closed', "b"]],
)
def test_raw_tsv_keeps_its_stray_quotes(write_file, texts):
    path = write_file("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read_rows(path, CLASSIFICATION_FIELDS).values["text"] == texts


CELLS = st.text('ab ,;|"\n\t中\u2028', min_size=1, max_size=8).map(lambda text: f"x{text}y")


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6),
    st.sampled_from([("csv", ","), ("csv", ";"), ("csv", "\t"), ("tsv", "\t")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example([("x\t\ny", "x;y")], ("csv", "\t"), csv.QUOTE_MINIMAL)
@example([("x\t\ny", "x;y")], ("tsv", "\t"), csv.QUOTE_MINIMAL)
@example([("xy", "x\na\ty")], ("csv", "\t"), csv.QUOTE_ALL)
def test_read_rows_round_trips_csv_writer_output(tmp_path_factory, pairs, dialect, quoting):
    path = tmp_path_factory.getbasetemp() / f"written.{dialect[0]}"
    with path.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter=dialect[1], quoting=quoting).writerows([("source", "target"), *pairs])
    try:
        assert list(zip(*read_rows(path, PAIR_FIELDS).values.values(), strict=True)) == pairs
    except InputError as error:
        # It is also a raw TSV of more rows.
        assert dialect[0] == "tsv" and "either one row or several" in str(error)
        assert all(line.count(b"\t") == 1 for line in path.read_bytes().splitlines() if line.strip())


def test_locations_are_file_line_numbers(write_file):
    rows = read_rows(write_file("a.csv", 'text,label\n"two\nlines",1\n\nlast,0\n'), CLASSIFICATION_FIELDS)
    assert rows.select([1]).format_location(0).endswith("a.csv, line 5")


def test_saved_positions_match_files_with_and_without_header(write_file):
    headerless_path = write_file("a.tsv", "gj\t1\t\tFirst one.\ngj\t0\t*\tSecond one.")
    trained = read_rows(headerless_path, CLASSIFICATION_FIELDS, ReadOptions(columns={"text": 4, "label": "2"}))
    assert trained.values == {"text": ["First one.", "Second one."], "label": ["1", "0"]}
    saved = json.loads(json.dumps(trained.columns))
    assert read_rows(headerless_path, CLASSIFICATION_FIELDS, ReadOptions(saved_columns=saved)).values == trained.values
    assert read_rows(headerless_path, [TEXT], ReadOptions(saved_columns=saved)).values["text"] == trained.values["text"]
    named = write_file("b.csv", 'text,label,a,b\n"Good, really",1,x,y\nNA,0,x,y\n')
    assert read_rows(named, CLASSIFICATION_FIELDS, ReadOptions(saved_columns=saved)).values == EXPECTED


def test_label_equal_to_column_name_is_not_header(write_file):
    path = write_file("a.csv", "Why so?,question\nIt is.,answer\nHow so?,question\n")
    assert len(read_rows(path, [TEXT], ReadOptions(saved_columns={"text": ["1"]}))) == 3
    assert len(read_rows(path, CLASSIFICATION_FIELDS, ReadOptions(columns={"text": 1, "label": 2}))) == 3
    rare = write_file("b.csv", "It is.,answer\nWhy so?,question\nIt was.,answer\n")
    assert len(read_rows(rare, [TEXT], ReadOptions(saved_columns={"text": ["1"]}))) == 3


@pytest.mark.parametrize("header", ["text,label", "body,stars", "Review text,My verdict"])
@pytest.mark.parametrize("labels", [("1", "0"), ("pos", "neg")])
def test_position_overrides_skip_header(write_file, header, labels):
    path = write_file("a.csv", header + "\n" + "".join(f"Row {i}.,{labels[i % 2]}\n" for i in range(4)))
    rows = read_rows(path, CLASSIFICATION_FIELDS, ReadOptions(columns={"text": 1, "label": 2}))
    assert rows.values["label"] == [*labels, *labels]
    assert rows.columns["text"] == header.split(",")[:1]


def test_ambiguous_first_row_is_rejected(write_file):
    with pytest.raises(InputError, match="may be a header or data"):
        read_rows(write_file("a.csv", "Great\nIt was bad.\nIt was fine.\n"), [TEXT])
    ambiguous_path = write_file(
        "b.csv", "Review (English),Verdict?\n" + "".join(f"Row {i}.,{'ab'[i % 2]}\n" for i in range(30))
    )
    with pytest.raises(InputError, match="may be a header or data"):
        read_rows(ambiguous_path, CLASSIFICATION_FIELDS, ReadOptions(columns={"text": 1, "label": 2}))


def test_single_column_keeps_unquoted_commas(write_file):
    assert read_rows(write_file("a.csv", "text\nYes, sir\nNo, sir\n"), [TEXT]).values["text"] == ["Yes, sir", "No, sir"]


def test_plain_text_has_one_row_per_line_or_is_tab_separated(write_file):
    assert read_rows(write_file("a.txt", 'text\n\n"a, b\tc\n'), [TEXT]).values["text"] == ["text", "", '"a, b\tc']
    rows = read_rows(write_file("b.txt", "Go.\tVa !\nHi, you.\tSalut, toi.\n"), PAIR_FIELDS)
    assert rows.values == {"source": ["Go.", "Hi, you."], "target": ["Va !", "Salut, toi."]}


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", "context,A,B,C,label\nWhy not,x,y,,B\n", None),
        ("a.csv", "p,q,r,s,label\nWhy,not,x,y,B\n", {"context": "p,q", "choices": [3, "s"]}),
        ("a.csv", 'context,choices,label\nWhy not,"[""x"", ""y""]",B\n', None),
        ("a.csv", "context,choices,label\nWhy not,\"['x', 'y']\",B\n", None),
        ("a.csv", "context,choices,label\nWhy not,['x' 'y'],B\n", None),
        ("a.json", '{"question": "Why not", "choices": {"text": ["x", "y"]}, "answerKey": "B"}', None),
        ("a.jsonl", '{"question":{"stem":"Why not","choices":[{"text":"x"},{"text":"y"}]},"label":"B"}', None),
    ],
)
def test_read_rows_parses_choice_lists(write_file, name, content, columns):
    rows = read_rows(write_file(name, content), CHOICE_FIELDS, ReadOptions(columns=columns))
    assert rows.values == {"context": ["Why not"], "choices": [["x", "y"]], "label": ["B"]}


def test_read_rows_accepts_python_collections():
    pairs = [("Good, really", 1), ("NA", 0.0)]
    dicts = [{"text": text, "label": label} for text, label in pairs]
    dataset = datasets.Dataset.from_list(dicts)
    for data in (pairs, dicts, dataset, dataset.to_iterable_dataset(), dataset.to_pandas()):
        assert read_rows(data, CLASSIFICATION_FIELDS).values == EXPECTED
    assert read_rows(pairs, [TEXT]).values["text"] == EXPECTED["text"]
    assert read_rows(["a", "", "b"], [TEXT]).values["text"] == ["a", "", "b"]
    with pytest.raises(InputError, match=r"item 1 has 3 value.*\(text, label\)"):
        read_rows([("a", "b", 1)], CLASSIFICATION_FIELDS)


@pytest.mark.parametrize(("labels", "expected"), [([-1, -1, None], [None] * 3), ([-1, 1, ""], ["-1", "1", None])])
def test_minus_one_is_a_label_unless_it_is_the_only_one(labels, expected):
    assert read_rows([("a", label) for label in labels], CLASSIFICATION_FIELDS).values["label"] == expected


def make_labeled_dataset(labels):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"]))
    return datasets.Dataset.from_dict({"text": ["a"] * len(labels), "label": labels}, features)


def test_parquet_keeps_class_names_and_is_never_stale(tmp_path, write_file):
    path = tmp_path / "a[1].parquet"
    for labels, expected in [([1, -1], ["no", None]), ([0, 1], ["yes", "no"])]:
        with path.open("wb") as stream:
            make_labeled_dataset(labels).to_parquet(stream)
        os.utime(path, (1, 1))
        for file in (path, write_file("b.parquet.gz", path.read_bytes())):
            rows = read_rows(file, CLASSIFICATION_FIELDS)
            assert (rows.values["label"], rows.label_names) == (expected, ["yes", "no"])


def test_only_hub_names_reach_load_dataset(monkeypatch):
    calls = []

    def load_dataset(path, name, split):
        calls.append((path, name, split))
        splits = datasets.DatasetDict(train=make_labeled_dataset([0]), validation=make_labeled_dataset([1]))
        return splits[split] if split else splits

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_rows("owner/set:part@validation", CLASSIFICATION_FIELDS).values["label"] == ["no"]
    assert read_rows("hf://datasets/owner/set", CLASSIFICATION_FIELDS).values["label"] == ["yes"]
    assert read_rows("hf://datasets/owner/set", CLASSIFICATION_FIELDS, ReadOptions(split="validation")).values[
        "label"
    ] == ["no"]
    assert calls[:2] == [("owner/set", "part", "validation"), ("owner/set", None, None)]
    with pytest.raises(InputError, match=r"no split 'test'.*'train', 'validation'"):
        read_rows("hf://datasets/owner/set", CLASSIFICATION_FIELDS, ReadOptions(split="test"))
    with pytest.raises(InputError, match="did not load as a Hub dataset"):
        read_rows("hf://datasets/owner/set@nope", CLASSIFICATION_FIELDS)
    calls.clear()
    for typo in (
        "dta/train.csv",
        "dta/all.csv@dev",
        "private/reviews",
        "private/reviews@2024",
        "private/reviews:v2",
        "train",
        "./a/b",
        "x" * 5000,
        "",
    ):
        with pytest.raises(InputError, match="There is no file or directory"):
            read_rows(typo, CLASSIFICATION_FIELDS)
    assert not calls


def test_directory_is_read_in_order_without_mixing_splits(write_file):
    write_file("parts/2.jsonl", '{"text": "NA", "label": 0}')
    write_file("parts/.hidden.csv", "x")
    write_file("parts/README.md", "x")
    assert (
        read_rows(write_file("parts/1.csv", 'text,label\n"Good, really",1').parent, CLASSIFICATION_FIELDS).values
        == EXPECTED
    )
    write_file("splits/train.csv", "text,label\na,1")
    directory = write_file("splits/dev.csv", "text,label\nb,1").parent
    assert read_rows(directory, CLASSIFICATION_FIELDS).values["text"] == ["a"]
    assert read_rows(directory, CLASSIFICATION_FIELDS, ReadOptions(split="validation")).values["text"] == ["b"]
    with pytest.raises(InputError, match="no split 'test'"):
        read_rows(directory, CLASSIFICATION_FIELDS, ReadOptions(split="test"))


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_non_utf8_file_requires_encoding_option(write_file, encoding):
    path = write_file("a.csv", "text,label\n好吃,1\n".encode(encoding))
    assert read_rows(path, CLASSIFICATION_FIELDS, ReadOptions(encoding=encoding)).values["text"] == ["好吃"]
    with pytest.raises(InputError, match=r"a\.csv is not utf-8.*encoding="):
        read_rows(path, CLASSIFICATION_FIELDS)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "", {}, "has no rows"),
        ("a.csv", "text,label\n", {}, "has no rows"),
        ("a.csv", "body,label\na,1\n", {}, "no column for 'text'.*'body', 'label'.*columns={'text'"),
        ("a.csv", "text,label\na,1\n", {"columns": {"text": "x"}}, "no column 'x'.*'text', 'label'"),
        ("a.csv", "text,label\na,1\n", {"columns": {"text": 3}}, "from 1 to 2"),
        ("a.csv", "text,label\na,1\n", {"columns": {"txt": 1}}, "fields are 'text', 'label'"),
        ("a.csv", "text,label\na,1\n", {"encoding": "base64"}, "encoding='base64' is unknown"),
        ("a.csv", "text,text,label\na,b,1\n", {}, "2 columns named 'text'"),
        ("a.csv", "text,label\na,1\nb, c,0\n", {}, "line 3 has 3 cells"),
        ("a.csv", 'text,label\n"a, b,1\nc,0\n', {}, "line 2: a quoted cell"),
        ("a.csv", "label,text\n1,a\n0\n", {}, "line 3: column 'text' is missing"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": }\n', {}, "line 2, column 10 is not valid JSON"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', {}, "line 1.*unpaired surrogate"),
        ("a.jsonl", '{"text": "a", "label": [[1, 2]]}', {}, "several labels"),
        pytest.param("a.json", "[" * 100_000, {}, "nested too deeply", id="nesting"),
        ("a.parquet", "text,label", {}, "not a valid Parquet file"),
        ("a.xlsx", "text,label", {}, "not an Excel workbook"),
    ],
)
def test_invalid_input_error_names_cause(write_file, name, content, options, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file(name, content), CLASSIFICATION_FIELDS, ReadOptions(**options))


def test_csv_reader_imports_no_arrow_or_excel_library(write_file):
    code = (
        "import sys; from hf_gpt1_lstm.data import labels, sources, writers;"
        "assert list(sources.read_lines(sys.argv[1])) == ['a'];"
        "assert not {'datasets', 'pyarrow', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write_file("a.csv", "text\na\n")], check=True)


def test_quoted_empty_cell_of_one_column_is_a_row(write_file):
    assert read_rows(write_file("a.csv", 'text\ngood\n""\n\n \nbad\n'), [TEXT]).values["text"] == ["good", "", "bad"]
    assert read_rows(write_file("b.csv", 'text,id\ngood,1\n""\n'), [TEXT]).values["text"] == ["good"]
