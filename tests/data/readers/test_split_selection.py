"""Held-out rows never reach training, whichever container holds the splits."""

import json

import datasets
import openpyxl
import pytest

from hf_gpt1_lstm.data.columns import FieldSpec, ReadOptions, parse_split
from hf_gpt1_lstm.data.readers.rows import read_rows
from hf_gpt1_lstm.data.sources import read_lines
from hf_gpt1_lstm.errors import InputError

FIELDS = [FieldSpec("text"), FieldSpec("label", "label")]


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return directory


def write_workbook(path, sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def build_container(container, directory, names):
    """One row for each split, whose text is the split's name."""
    rows = {name: [{"text": name, "label": "x"}] for name in names}
    match container:
        case "files":
            contents = {f"reviews_{name}.csv": f"text,label\n{name},x\n" for name in names}
            return write_files(directory, contents | {"classes.txt": "x\n"})
        case "subdirectories":
            return write_files(directory, {f"{name}/x/1.txt": name for name in names})
        case "sheets":
            sheets = {name: [["text", "label"], [name, "x"]] for name in names}
            return write_workbook(directory / "a.xlsx", {"Summary": [["label", "count"], ["x", 1]]} | sheets)
        case "keys":
            return write_files(directory, {"a.json": json.dumps({"version": 1} | rows)}) / "a.json"
        case "column":
            content = "text,label,Split\n" + "".join(f"{name},x,{name}\n" for name in names)
            return write_files(directory, {"a.csv": content}) / "a.csv"
        case "records":
            return [{"text": name, "label": "x", "subset": name} for name in names]
    return datasets.DatasetDict({name: datasets.Dataset.from_list(rows[name]) for name in names})


def read_texts(data, split):
    return read_rows(data, FIELDS, ReadOptions(split=split)).values["text"]


CONTAINERS = ["files", "subdirectories", "sheets", "keys", "column", "records", "dataset"]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "names", [("test", "dev", "train"), ("Testing", "dev1", "trainSet"), ("holdout", "val", "train")]
)
def test_requested_split_is_selected(tmp_path, container, names):
    data = build_container(container, tmp_path, names)
    for split, name in zip(("test", "validation", "train"), names, strict=True):
        assert read_texts(data, split) == list(read_lines(data, ReadOptions(split=split))) == [name]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", ["test", "validation", "eval"])
def test_single_held_out_split_is_not_trained_on(tmp_path, container, name):
    data = build_container(container, tmp_path, [name])
    with pytest.raises(InputError, match="no split 'train'"):
        read_texts(data, "train")
    assert read_texts(data, "test") == read_texts(data, "predict") == [name]


@pytest.mark.parametrize("container", ["files", "subdirectories", "sheets", "keys", "column", "dataset"])
def test_single_training_split_is_not_evaluated(tmp_path, container):
    data = build_container(container, tmp_path, ["train"])
    for split in ("test", "validation"):
        with pytest.raises(InputError, match=f"no split '{split}'"):
            read_texts(data, split)
    assert read_texts(data, "predict") == ["train"]


@pytest.mark.parametrize("container", ["sheets", "keys", "column"])
def test_selector_overrides_requested_split(tmp_path, container):
    data = build_container(container, tmp_path, ["train", "test"])
    assert read_texts(f"{data}@test", "train") == ["test"]
    assert read_texts(f"{data}@train", "predict") == ["train"]
    with pytest.raises(InputError, match=r"'other', only .*'train', 'test'"):
        read_texts(f"{data}@other", "train")


def test_prediction_keeps_all_rows_of_a_split_column(tmp_path):
    assert read_texts(build_container("column", tmp_path, ["train", "test"]), "predict") == ["train", "test"]


def test_error_lists_matching_sheets(tmp_path):
    with pytest.raises(InputError, match=r"'May', 'June'.*a\.xlsx@SHEET"):
        read_texts(build_container("sheets", tmp_path, ["May", "June"]), "train")


def test_file_name_overrides_its_directory(tmp_path):
    build_container("files", tmp_path / "training data", ["train", "test"])
    assert [read_texts(tmp_path, split) for split in ("train", "test")] == [["train"], ["test"]]


def test_documents_beside_a_table_are_not_dropped(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a.txt", "b.txt", "c.txt", "index.csv"], "text,label\na,x\n"))
    with pytest.raises(InputError, match=r"both text files and tables \('index\.csv'\)"):
        read_texts(tmp_path, "predict")


def test_class_named_like_a_split_is_not_dropped(tmp_path):
    write_files(tmp_path, dict.fromkeys(["sales/1.txt", "legal/1.txt", "dev/1.txt"], "a"))
    with pytest.raises(InputError, match="dev may be a class or a held-out split"):
        read_texts(tmp_path, "train")
    assert read_rows(f"{tmp_path}@all", FIELDS).values["label"] == ["dev", "legal", "sales"]


def write_column(directory, column, values):
    content = f"text,label,{column}\n" + "".join(f"row {index},x,{value}\n" for index, value in enumerate(values))
    return write_files(directory, {"a.csv": content}) / "a.csv"


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("year", ["2012test"] * 500 + ["2012train"] * 1004 + ["2013"] * 10),  # GLUE STS-B
        ("vehicle", ["train"] * 1200 + ["bus"] * 5),
        ("status", ["valid"] * 1200),
        ("asset_type", ["train", "bus", "tram"]),
        ("dataset", ["imdb", "eval"]),
        ("environment", ["dev", "test"]),
        ("title", ["night train", "blood test"]),
        ("keyword", ["train", "test", *range(30)]),
        ("test_passed", [0, 1]),
        ("fold", [0, 1, 2]),
    ],
)
def test_data_column_with_split_words_keeps_all_rows(tmp_path, column, values):
    path = write_column(tmp_path, column, values)
    assert len(read_texts(path, "train")) == len(read_texts(path, "test")) == len(values)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("origin", ["train"] * 1500 + ["test"]),
        ("type", ["train", "test", "unsup"]),
        ("Usage", ["Training", "PublicTest", "PrivateTest"]),
        ("mode", ["train", "test_seen"]),
        ("split", ["train", "test", "unsup"]),
        ("split", ["train", ""]),
    ],
)
def test_ambiguous_split_column_requires_selector(tmp_path, column, values):
    path = write_column(tmp_path, column, values)
    with pytest.raises(InputError, match=rf"Column '{column}'.*a\.csv@VALUE.*a\.csv@all"):
        read_texts(path, "train")
    assert len(read_texts(f"{path}@{values[0]}", "train")) == values.count(values[0])
    assert len(read_texts(f"{path}@all", "train")) == len(values)


@pytest.mark.parametrize(("column", "values"), [("is_test", [0, 1]), ("is_valid", [False, True])])
def test_boolean_split_column_is_rejected(column, values):
    with pytest.raises(InputError, match=f"Column '{column}'.*remove the column"):
        read_texts([{"text": "a", "label": "x", column: value} for value in values], "train")


def test_linked_subdirectory_is_read_once(tmp_path):
    write_files(tmp_path, {"data/a.txt": "a", "other/b.txt": "b"})
    (tmp_path / "data/link").symlink_to(tmp_path / "other")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert list(read_lines(tmp_path / "data")) == ["a", "b"]


def test_split_word_in_a_title_keeps_other_documents(tmp_path):
    names = ["a.txt", "b.txt", "blood test.txt", "c.txt", "night train.txt"]
    write_files(tmp_path, {name: name for name in names})
    assert list(read_lines(tmp_path, ReadOptions(split="predict"))) == names
    assert list(read_lines(tmp_path, ReadOptions(split="train"))) == [
        name for name in names if name != "blood test.txt"
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wnut17train.conll", "train"),
        ("eng.testa", "validation"),
        ("newstest2014.de", "test"),
        ("train_and_test.csv", "test"),
        ("cloze_test_val.csv", "validation"),
        ("held-out.txt", "holdout"),
        ("latest contest.txt", None),
        ("constraints.csv", None),
    ],
)
def test_parse_split_matches_split_words(name, expected):
    assert parse_split(name) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("IMDBTrain.csv", "IMDBTest.csv"),
        ("SMStrain.csv", "SMStest.csv"),
        ("imdbtrain.csv", "imdbtest.csv"),
        ("train.csv", "unseen.csv"),
        ("train.csv", "test.csv", "sample_submission.csv"),
        ("train/a.csv", "test/train.csv"),
    ],
)
def test_training_reads_only_the_training_file(tmp_path, names):
    write_files(tmp_path, {name: f"text,label\n{name},x\n" for name in names})
    assert read_texts(tmp_path, "train") == [names[0]]


@pytest.mark.parametrize(
    "names",
    [
        ("blood test.txt", "training plan.txt"),
        ("blood test.txt", "training plan.txt", "invoice.txt"),
        ("Train.txt", "Test.txt", "Bus.txt"),
        ("test1.txt", "test2.txt"),
    ],
)
def test_prediction_reads_every_document(tmp_path, names):
    write_files(tmp_path, dict.fromkeys(names, "one\ntwo"))
    assert read_rows(tmp_path, FIELDS[:1], ReadOptions(split="predict")).values["text"] == ["one\ntwo"] * len(names)


def test_split_files_among_many_documents_require_selector(tmp_path, caplog):
    write_files(tmp_path, dict.fromkeys(["Train.txt", "Test.txt", "a.txt", "b.txt", "c.txt", "readme.txt"], "text"))
    with pytest.raises(InputError, match=r"among 3 that are not.*@all"):
        read_lines(tmp_path)
    assert len(list(read_lines(f"{tmp_path}@all"))) == 5
    assert ": 'readme.txt'" in caplog.text


def test_sheet_name_has_priority_over_header(tmp_path):
    sheets = {"train": [["text", "label"], ["a", "x"]], "test": [["id", "body"], [1, "b"]]}
    with pytest.raises(InputError, match=r"no column for 'text'.*'body'"):
        read_rows(write_workbook(tmp_path / "a.xlsx", sheets), FIELDS[:1], ReadOptions(split="predict"))


def test_second_training_sheet_is_not_dropped(tmp_path):
    with pytest.raises(InputError, match=r"'train', 'train 2'.*@SHEET"):
        read_texts(build_container("sheets", tmp_path, ["train", "train 2", "test"]), "train")


@pytest.mark.parametrize("title", ["Evaluation forms", "Training feedback"])
def test_single_sheet_with_split_word_serves_every_split(tmp_path, title):
    path = build_container("sheets", tmp_path, [title])
    assert read_texts(path, "train") == read_texts(path, "test") == [title]
