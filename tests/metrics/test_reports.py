"""Reports against scikit-learn, SciPy and seqeval."""

import numpy as np
import pytest
from scipy import stats
from seqeval.metrics import classification_report
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from hf_gpt1_lstm.metrics import reports
from hf_gpt1_lstm.metrics.intervals import compute_wilson_interval
from hf_gpt1_lstm.utils.report_tables import iter_tables, split_report


def sample_predictions(class_count, row_count, seed=0):
    rng = np.random.default_rng(seed)
    expected = rng.integers(class_count, size=row_count)
    return np.where(rng.random(row_count) < 0.7, expected, rng.integers(class_count, size=row_count)), expected


def assert_classes_match(report, expected, predicted, class_count):
    columns = metrics.precision_recall_fscore_support(expected, predicted, labels=range(class_count), zero_division=0)
    actual = [[row[key] for row in report["per_class"].values()] for key in ("precision", "recall", "f1", "support")]
    np.testing.assert_allclose(actual, columns)


@pytest.mark.parametrize(("class_count", "row_count"), [(2, 80), (5, 200), (30, 40)])
def test_single_label_report_matches_scikit_learn(class_count, row_count):
    predicted, expected = sample_predictions(class_count, row_count)
    names = list(map(str, range(class_count)))
    report = reports.build_single_label_report(predicted.tolist(), expected.tolist(), [0.9] * row_count, names)
    assert_classes_match(report, expected, predicted, class_count)
    assert (
        report["confusion_matrix"] == metrics.confusion_matrix(expected, predicted, labels=range(class_count)).tolist()
    )
    constant = DummyClassifier().fit(expected, expected).predict(expected)
    assert report["majority_baseline"]["accuracy"] == pytest.approx(metrics.accuracy_score(expected, constant))
    macro_f1 = metrics.f1_score(expected, constant, average="macro")
    assert report["majority_baseline"]["macro_f1"] == pytest.approx(macro_f1)
    values, details = split_report(report)
    assert all(type(value) is float for value in values.values())
    assert all(low <= values[name] <= high for name, (low, high) in details["confidence_intervals"].items())
    *_, (title, rows) = iter_tables(details)
    assert ("most frequent errors" in title) == (class_count > 10) and len(rows) <= 11


def test_multi_label_report_matches_scikit_learn():
    rng = np.random.default_rng(0)
    expected = (rng.random((90, 4)) < 0.3).astype(int)
    predicted = expected ^ (rng.random((90, 4)) < 0.15)
    report = reports.build_multi_label_report(predicted.tolist(), expected.tolist(), np.ones((90, 4)), "abcd")
    assert_classes_match(report, expected, predicted, 4)
    for average in ("micro", "macro"):
        assert report[f"{average}_f1"] == pytest.approx(metrics.f1_score(expected, predicted, average=average))
    assert report["exact_match"] == pytest.approx(metrics.accuracy_score(expected, predicted))
    assert report["calibration_error"] == pytest.approx(metrics.hamming_loss(expected, predicted))
    assert report["confusion_matrix"] == metrics.multilabel_confusion_matrix(expected, predicted).tolist()


def test_span_report_matches_seqeval():
    predicted, expected = np.random.default_rng(0).choice(["O", "B-A", "I-A", "B-B"], (2, 30, 6)).tolist()
    report = reports.build_tagging_report(predicted, expected, has_spans=True)
    reference = classification_report(expected, predicted, output_dict=True)
    for name, values in report["per_class"].items():
        assert list(values.values()) == pytest.approx(list(reference[name].values()))
    assert list(report["per_class"]) == ["A", "B"]


@pytest.mark.parametrize(("correct_count", "row_count"), [(0, 5), (7, 8), (20, 20), (900, 1000)])
def test_wilson_interval_matches_scipy(correct_count, row_count):
    expected = stats.binomtest(correct_count, row_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count / row_count, row_count) == pytest.approx(list(expected))


def test_pearson_interval_matches_scipy():
    scores, noise = np.random.default_rng(0).normal(size=(2, 25))
    report = reports.build_regression_report(scores.tolist(), (scores + noise).tolist())
    expected = stats.pearsonr(scores, scores + noise).confidence_interval()
    assert report["confidence_intervals"]["pearson"] == pytest.approx(list(expected))


def test_bootstrap_interval_matches_scipy():
    predicted, expected = sample_predictions(2, 200)
    report = reports.build_single_label_report(predicted.tolist(), expected.tolist(), [1.0] * 200, "ab")

    def compute_f1(left, right, axis):
        return 2 * (left * right).sum(axis) / (left + right).sum(axis)

    result = stats.bootstrap((predicted, expected), compute_f1, paired=True, method="percentile", rng=0)
    assert report["confidence_intervals"]["f1"] == pytest.approx(list(result.confidence_interval), abs=0.01)


def test_intervals_have_a_width_without_errors_and_are_omitted_for_many_rows():
    labels = [0, 1] * 5
    intervals = reports.build_single_label_report(labels, labels, [1.0] * 10, "ab")["confidence_intervals"]
    assert all(low < 0.8 and high == 1 for low, high in intervals.values())
    assert "confidence_intervals" not in reports.build_choice_report([0] * 2001, [0] * 2001, [1.0] * 2001)


def test_calibration_error_matches_its_definition():
    rng = np.random.default_rng(0)
    confidences, is_correct = np.append(rng.random(299), 1.0), rng.random(300) < 0.6
    masks = [(confidences > index / 15) & (confidences <= (index + 1) / 15) for index in range(15)]
    expected = sum(mask.mean() * abs(is_correct[mask].mean() - confidences[mask].mean()) for mask in masks)
    assert reports.compute_calibration_error(is_correct, confidences) == pytest.approx(expected)
