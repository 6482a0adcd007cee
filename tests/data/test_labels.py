import pytest

from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.labels import MAX_CLASSES, SINGLE_LABEL, LabelEncoder, drop_unlabeled_rows, infer_labels
from hf_gpt1_lstm.data.readers.rows import Rows, read_rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.tasks.multiple_choice import parse_answer_indices


def make_rows(labels, text="a"):
    return read_rows([(text, label) for label in labels], [FieldSpec("text"), FieldSpec("label", "label")])


def make_questions(labels, choices=("red", "green", "blue"), names=None):
    return Rows("a.csv", {"choices": [list(choices)] * len(labels), "label": labels}, label_names=names)


@pytest.mark.parametrize(
    ("labels", "problem_type", "may_be_scores", "names"),
    [
        ([10, "2", " 2.0", -1, None], None, False, ("-1", "2", "10")),
        (["b", "NA", "a"], SINGLE_LABEL, True, ("NA", "a", "b")),
        (["a", "A", "b"], SINGLE_LABEL, False, ("A", "a", "b")),
        (["a", "a,b", "b"], SINGLE_LABEL, False, ("a", "a,b", "b")),
        (["none", "unknown", "Na"], None, False, ("Na", "none", "unknown")),
        (["+", "-"], None, False, ("+", "-")),
        (["Food, drink", "Sci/Tech", "World"], None, False, ("Food, drink", "Sci/Tech", "World")),
        (["Food, Drink", "Food, Delivery"], SINGLE_LABEL, False, ("Food, Delivery", "Food, Drink")),
        (["yes", "no", "maybe"], None, False, ("maybe", "no", "yes")),
        (["N", "V", "A", "0"], None, False, ("0", "A", "N", "V")),
        (["NONE", "HATE"], None, False, ("HATE", "NONE")),
        (["01", "001", "2"], SINGLE_LABEL, False, ("01", "001", "2")),
        (["under 1,000", "over 1,000"], None, False, ("over 1,000", "under 1,000")),
        (["good", "very good", "bad"], None, False, ("bad", "good", "very good")),
        (["caf\u00e9", "cafe\u0301", "tea"], None, False, ("café", "tea")),
        ([0, 1], None, True, ("0", "1")),
        ([0, "2,5", 5], None, True, None),
        ([1, 2, 3], "regression", False, None),
        ([1, 2.5, 3], SINGLE_LABEL, True, ("1", "2.5", "3")),
        ([0, 1, 0, 1, "n/a"], SINGLE_LABEL, False, ("0", "1", "n/a")),
    ],
)
def test_infer_labels_distinguishes_classes_from_scores(labels, problem_type, may_be_scores, names):
    assert infer_labels(make_rows(labels), problem_type, may_be_scores=may_be_scores).names == names


@pytest.mark.parametrize(
    ("labels", "may_be_scores", "message"),
    [
        ([1, 2, 3], True, "problem_type='regression'"),
        ([1, 2.5], False, "problem_type='regression'"),
        ([1, 1.0, None], False, "Every row of the list has the label '1'"),
        ([1, 2.5, 3, 4, "n/a"], True, "item 5 has the label 'n/a', but scores must be numbers"),
        ([0, 1, 0, 1, "#N/A"], False, "item 5 has the label '#N/A', which is a formula error"),
        (["pos", "neg", "Pos."], False, r"item 3 has the label 'Pos\.', and another is 'pos'"),
        (["pos", "neg", -1], False, "item 3 has the label '-1', which may be a missing value"),
        (["pos", "neg", "'pos'"], False, "item 3 .*another is 'pos'"),
        (["pos", "neg", "pos\u200b"], False, "item 3 .*another is 'pos'"),
        (["1", "-1", "+1"], False, "item 3 .*another is '1'"),
        (["billing, urgent", "billing, low", "tech"], False, "item 1 .*may be several labels.*problem_type"),
        (["0", "1", "TRUE", "FALSE"], False, "item 3 .*another is '1'"),
        (["yes", "no", "Y", "N"], False, "item 3 .*another is 'yes'.*problem_type"),
        (["1", "2", "01"], False, "item 3 .*another is '1'"),
        ([None, -1], False, "no labeled row"),
        (range(MAX_CLASSES + 1), False, "over the limit"),
    ],
)
def test_infer_labels_rejects_ambiguous_labels(labels, may_be_scores, message):
    with pytest.raises(InputError, match=message):
        infer_labels(make_rows(labels), None, may_be_scores=may_be_scores)


@pytest.mark.parametrize("classes", [["pos", "neg"], ["0", "1"]])
@pytest.mark.parametrize(
    "label", ["NA", "nan", "NaN", "NULL", "N/A", "n/a", "None", "NONE", "(blank)", "<NA>", "\\N", "?", "-"]
)
def test_missing_value_marker_is_rejected_with_its_cells(classes, label):
    with pytest.raises(InputError, match=r"item 3 has the label .*problem_type.*item 5"):
        infer_labels(make_rows([*classes, label, classes[0], label]), None, may_be_scores=False)


@pytest.mark.parametrize(
    "label",
    [
        "bill,urgent",
        "bill, urgent",
        "a|b",
        "a;b",
        "['bill', 'tax']",
        '["bill"]',
        "[]",
        "bill/tax",
        "bill tax",
        "Bill",
        "y",
    ],
)
def test_multiple_labels_and_second_spellings_are_rejected(label):
    with pytest.raises(InputError, match="item 4 has the label"):
        infer_labels(make_rows(["bill", "tax", "Y", label]), None, may_be_scores=False)


@pytest.mark.parametrize(
    ("trained", "labels", "expected"),
    [
        (("pos", "neg"), ["neg"], ("pos", "neg")),
        (("pos", "neg"), ["NEG", "mixed"], ("pos", "neg", "mixed")),
        (("NA", "EU"), ["NA", "APAC"], ("NA", "EU", "APAC")),
        (("pos", "neg"), ["spam", "ham"], ("pos", "neg", "ham", "spam")),
        (("pos", "neg"), ["mixed"], ("pos", "neg", "mixed")),
        (("1", "2", "3"), [3, 2, 1], ("1", "2", "3")),
        (None, [1, 2, 5], None),
        (None, [0, 1], ("0", "1")),
    ],
)
def test_trained_labels_are_extended(trained, labels, expected):
    assert infer_labels(make_rows(labels), None, may_be_scores=True, trained=LabelEncoder(trained)).names == expected


def test_infer_labels_rejects_total_row():
    rows = Rows("a.csv", {"text": ["a", "b", "Total"], "label": ["1.5", "4", "5.5"]})
    with pytest.raises(InputError, match="row 3 holds the sum"):
        infer_labels(rows, None, may_be_scores=True)


def test_class_label_order_is_preserved():
    rows = Rows("set", {"label": ["no", "yes"]}, label_names=["yes", "maybe", "no"])
    assert infer_labels(rows, None, may_be_scores=True).encode(rows) == [2, 0]


def test_label_encoder_encodes_scores_and_classes():
    assert LabelEncoder(None).encode(make_rows(["2,5", "−1", 1e-7])) == [2.5, -1, 1e-7]
    assert LabelEncoder(("false", "true")).encode(make_rows([True, "FALSE"])) == [1, 0]
    with pytest.raises(InputError, match=r"item 2 has the label 'meh'.*'neg', 'pos'"):
        LabelEncoder(("neg", "pos")).encode(make_rows(["pos", "meh"]))
    with pytest.raises(InputError, match="write the names"):
        LabelEncoder(("neg", "pos")).encode(make_rows([0, 1]))


def test_unlabeled_rows_are_dropped_and_counted(caplog):
    rows = drop_unlabeled_rows(make_rows(["", "a", None]))
    assert (rows.values["label"], rows.format_location(0)) == (["a"], "the list, item 2")
    assert "2 of 3 rows" in caplog.text
    with pytest.raises(InputError, match="no text in any row"):
        drop_unlabeled_rows(make_rows([0, 1], text=""))


@pytest.mark.parametrize(
    ("rows", "base"),
    [
        (make_questions(["0", "2"]), 0),
        (make_questions(["1", "3"]), 1),
        (make_questions(["A", "(c)"]), 1),
        (make_questions(["red", "blue"]), 0),
        (make_questions(["red", "2"]), 0),
        (make_questions(["2", "7"], ["2", "4", "7"]), 0),
        (make_questions(["0", "2"], ["2", "4", "7"]), 0),
        (make_questions(["one", "three"], names=["one", "two", "three"]), 0),
    ],
)
def test_answers_parse_as_index_letter_or_text(rows, base):
    assert parse_answer_indices(rows, base) == [0, 2]


@pytest.mark.parametrize(
    ("rows", "base", "message"),
    [
        (make_questions(["1", "3"]), 0, "row 2 .*label_base=1"),
        (make_questions(["1", "0"]), 1, "row 2 .*label_base=0"),
        (make_questions(["1", "2"] * 15), 0, "label_base=1"),
        (make_questions(["D"]), 0, "none of its 3 choices"),
        (make_questions(["1"], ["a", "", "c"]), 0, "none of its 3 choices"),
        (make_questions(["1", "2"], ["2", "1", "0"]), 0, "text or its index"),
    ],
)
def test_ambiguous_answers_are_rejected(rows, base, message):
    with pytest.raises(InputError, match=message):
        parse_answer_indices(rows, base)
