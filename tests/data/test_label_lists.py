import random

import numpy as np
import pytest

from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.groups import group_rows
from hf_gpt1_lstm.data.label_lists import encode_label_lists, infer_list_classes, parse_label_lists
from hf_gpt1_lstm.data.labels import MULTI_LABEL, SINGLE_LABEL, infer_labels
from hf_gpt1_lstm.data.readers.rows import Rows, read_rows
from hf_gpt1_lstm.errors import InputError


def parse_rows(cells, problem_type=None, known=()):
    rows = read_rows([("a", cell) for cell in cells], [FieldSpec("text"), FieldSpec("label", "label")])
    return parse_label_lists(rows, problem_type, known)


FORMATS = {
    "list": list,
    "array": np.array,
    "python": str,
    "tuple": lambda names: str(tuple(names)),
    "numpy": lambda names: str(np.array(names)),
    "postgresql": lambda names: "{" + ",".join(map(str, names)) + "}",
    **{repr(text): lambda names, text=text: text.join(map(str, names)) for text in (",", ", ", ";", " | ", "、", "\n")},
}


@pytest.mark.parametrize("names", [["card", "pin code", "退款", "how_long"], [10, 0, 3, 205]])
@pytest.mark.parametrize("format_name", FORMATS)
def test_every_list_notation_gives_the_same_labels(format_name, names):
    rng = random.Random(0)
    lists = [rng.sample(names, rng.randint(0, 3)) for _ in range(60)]
    assert parse_rows(map(FORMATS[format_name], lists)).values["label"] == [list(map(str, row)) for row in lists]


@pytest.mark.parametrize(
    ("cells", "problem_type", "known", "expected"),
    [
        ([["a"], ["b"], None], None, (), ["a", "b", None]),
        (["['a']", "['b']"], None, (), ["a", "b"]),
        ([["a"], [], None, "b", ["a", "a"]], None, (), [["a"], [], None, ["b"], ["a"]]),
        (["[spam]", "[ham]"], None, (), ["[spam]", "[ham]"]),
        (["Food, drink", "Travel"], None, (), ["Food, drink", "Travel"]),
        (["0,5", "1,0", "1,5", "0,1", "5,1", "0,0"], None, (), ["0,5", "1", "1,5", "0,1", "5,1", "0"]),
        (["a,b", "a", "b", "b,a"], SINGLE_LABEL, (), ["a,b", "a", "b", "b,a"]),
        (["a,b", "a", "b", "a,b"], None, ("a", "a,b", "b"), ["a,b", "a", "b", "a,b"]),
        (["Food, drink|Travel", "Food, drink"], MULTI_LABEL, (), [["Food, drink", "Travel"], ["Food, drink"]]),
        (["Food, drink", None], MULTI_LABEL, ("Food, drink", "Travel"), [["Food, drink"], []]),
        (["a;b", "b,c", "c"], MULTI_LABEL, (), [["a", "b"], ["b", "c"], ["c"]]),
        (["a b", "a", "b", "a c"], MULTI_LABEL, (), [["a", "b"], ["a"], ["b"], ["a", "c"]]),
        (["pin code", "TV/radio"], MULTI_LABEL, (), [["pin code"], ["TV/radio"]]),
        (["3,0", "2"], MULTI_LABEL, (), [["3", "0"], ["2"]]),
        ([[1.0, 0.0, 1.0], [0, 0, 0]], None, (), [["0", "2"], []]),
        ([[0, 1, 1]], MULTI_LABEL, ("x", "y", "z"), [["y", "z"]]),
        ([[0, 1]], MULTI_LABEL, ("0", "1", "2"), [["0", "1"]]),
    ],
)
def test_cells_are_split_only_where_they_are_lists(cells, problem_type, known, expected):
    assert parse_rows(cells, problem_type, known).values["label"] == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["billing, refund", "billing, invoice", "tech"] * 9,  # a hierarchy
        ["good", "bad"] * 50 + ["good,bad"] * 2,  # probably mistakes
        ["1,2", "2,3", "1,3", "1", "2", "3"],  # or decimal numbers
    ],
)
def test_ambiguous_cells_raise_with_the_setting(cells):
    with pytest.raises(InputError, match="problem_type='multi_label_classification'"):
        infer_labels(parse_rows(cells), None, may_be_scores=False)


def test_invalid_lists_raise_with_their_location():
    with pytest.raises(InputError, match="item 2 holds several labels"):
        parse_rows([["a"], ["a", "b"]], SINGLE_LABEL)
    with pytest.raises(InputError, match=r"item 2 has the label 'Card', and another is 'card'"):
        infer_list_classes(parse_rows([["card", "pin"], ["Card"], ["card"]]), None, None)
    with pytest.raises(InputError, match=r"item 3 has the label 'c', but the model's labels"):
        encode_label_lists(parse_rows([["a", "b"], [], ["a", "c"]]), ("a", "b"))


def test_trained_classes_keep_their_indices():
    rows = parse_rows([["B", "c"], [], ["a"]])
    assert (names := infer_list_classes(rows, None, ("z", "b"))) == ("z", "b", "a", "c")
    assert encode_label_lists(rows, names) == [[0, 1, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]]


def test_group_rows_sorts_values_and_expands_lists():
    rows = Rows("a.csv", {"text": [*"abcd"]}, input_columns=[{"Year": value} for value in (10, "9", [9, 10], 9.0)])
    groups = group_rows(rows, "year")
    assert [(name, group.values["text"]) for name, group in groups.items()] == [("9", [*"bcd"]), ("10", [*"ac"])]
    with pytest.raises(InputError, match=r"no column of a\.csv.*'Year'"):
        group_rows(rows, "month")
