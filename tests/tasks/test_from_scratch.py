"""The from-scratch defaults of classification, pairs and tagging, and their linear terms."""

import random

import numpy as np
import pytest
import tiny
import torch
from scipy import sparse
from sklearn.naive_bayes import ComplementNB
from transformers import AutoModelForSequenceClassification, pipeline

from hf_gpt1_lstm import InputError, evaluate, load_model, load_tokenizer, predict, train
from hf_gpt1_lstm.inference.calibration import initialize_calibration
from hf_gpt1_lstm.inference.linear_models import fit_naive_bayes
from hf_gpt1_lstm.inference.linear_terms import assign_folds, compute_noise_factor, cross_validate, fit_ensemble_weights
from hf_gpt1_lstm.loading.bidirectional_defaults import MAX_TRAINING_WORDS, DataProfile, derive_bidirectional_defaults
from hf_gpt1_lstm.loading.ngram_tables import sample_row_indices
from hf_gpt1_lstm.loading.pretrained import load_config

SMALL = {"model": "lstm", "embedding_size": 16, "hidden_size": 8, "precision": "fp32"}


@pytest.fixture(scope="module", params=["lstm", "gpt1"])
def model_settings(request, tmp_path_factory):
    """The bidirectional model, or a pretrained GPT-1 that can read `create_word`."""
    if request.param == "lstm":
        return SMALL
    rng = random.Random(0)
    lines, out = [f"{create_word(rng)} {create_word(rng)}" for _ in range(100)], tmp_path_factory.mktemp("lm")
    return {"model": train("lm", lines, out, model="gpt1", vocabulary="char", n_layer=1, n_embd=64, max_steps=1)}


def create_word(rng):
    return "".join(rng.choices("bcdfghklmprst", k=5))


def create_pairs(count, labels, seed=0):
    """The second label marks a pair that shares words."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        words = [create_word(rng) for _ in range(6)]
        second = words[1:3] if index % 2 else words[3:]
        rows.append({"sentence1": " ".join(words[:3]), "sentence2": " ".join(second), "label": labels[index % 2]})
    return rows


def test_linear_term_labels_unseen_word_forms_in_every_interface(tmp_path):
    run = train("classification", tiny.reviews(), tmp_path, max_steps=1, learning_rate=0, **SMALL)
    texts = ["Superbly made!", "What awfulness."]
    records = predict(run, texts)
    assert [record["prediction"] for record in records] == ["good", "bad"]
    for record, output in zip(records, pipeline("text-classification", str(tmp_path))(texts), strict=True):
        assert output["score"] == pytest.approx(record["probabilities"][output["label"]], abs=1e-5)
    assert evaluate(run, tiny.reviews())["calibration_error"] == pytest.approx(
        run.metrics["calibration_error"], abs=1e-4
    )
    relabeled = AutoModelForSequenceClassification.from_pretrained(run.out, num_labels=5, ignore_mismatched_sizes=True)
    assert not relabeled.ngram_score.weight.any() and not relabeled.ngram_score.bias.any()


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_continued_training_keeps_the_linear_term(family, tmp_path):
    first = tiny.train("classification", tmp_path / "first", family, max_steps=1, ngram_weight=2)
    rows = [{"text": "the soup was chilly", "label": "bad"}, {"text": "a chilly soup", "label": "good"}]
    second = train("classification", rows, tmp_path / "second", model=first, max_steps=1, learning_rate=0)
    assert load_config(second).vocab_size > load_config(first).vocab_size
    before, after = (predict(run, ["the film was superb"])[0]["probabilities"] for run in (first, second))
    assert after == pytest.approx(before, abs=0.01)


def test_continued_training_on_more_rows_replaces_the_linear_term(tmp_path):
    first = train("classification", tiny.reviews(12), tmp_path / "first", max_steps=1, **SMALL)
    rows = tiny.reviews() + [{"text": f"the {thing} was okay", "label": "neutral"} for thing in tiny.THINGS]
    second = train("classification", rows, tmp_path / "second", model=first, max_steps=1, learning_rate=0)
    assert evaluate(second, rows)["accuracy"] == 1


def test_pair_model_continues_with_its_intercept_and_only_on_pairs(tmp_path):
    rows = tiny.task_rows("entailment")
    first = train("entailment", rows, tmp_path / "first", max_steps=1, **SMALL)
    second = train("entailment", rows, tmp_path / "second", model=first, max_steps=1, learning_rate=0)
    before, after = (predict(run, [("the soup", "good")])[0]["probabilities"] for run in (first, second))
    assert after == pytest.approx(before, abs=1e-5)
    with pytest.raises(InputError, match="two texts of a pair"):
        train("classification", tiny.reviews(), tmp_path / "third", model=first)


def test_chinese_tagger_ignores_spaces_between_digits(tmp_path):
    rows = [{"tokens": list(f"{19 + n}年出生于北京市海淀区"), "tags": ["YEAR"] * 3 + ["X"] * 9} for n in range(30)]
    run = train("tagging", rows, tmp_path, max_steps=1, **SMALL)
    model, tokenizer = load_model(run, device="cpu"), load_tokenizer(run)
    spaced, unspaced = (model(**tokenizer(text, return_tensors="pt")).logits[0] for text in ("1 9年", "19年"))
    torch.testing.assert_close(spaced[[1, 3, 4]], unspaced[1:4])


def test_cross_validation_keeps_duplicates_together_and_skips_single_rows():
    rows, labels = [[index % 12] for index in range(24)] + [[12]], np.array([0, 1] * 12 + [2])
    folds = assign_folds(rows, labels)
    assert folds[:12].tolist() == folds[12:24].tolist()
    features = sparse.csr_matrix(np.eye(13)[np.ravel(rows)])
    assert cross_validate(features, labels, folds, 3)[1].tolist() == [0, 1] * 12


def test_sample_of_a_large_file_has_every_class():
    classes = [0] * 950 + list(range(1, 51))
    assert {classes[index] for index in sample_row_indices([[0]] * 1000, 70, classes)} == set(classes)


def test_small_file_of_noise_gives_no_confident_predictions(model_settings, tmp_path):
    rng = random.Random(0)
    rows = [{"text": f"{create_word(rng)} {create_word(rng)}", "label": rng.choice("xy")} for _ in range(200)]
    run = train("classification", rows[:150], tmp_path, max_steps=20, learning_rate=4e-3, **model_settings)
    confidences = [max(record["probabilities"].values()) for record in predict(run, [r["text"] for r in rows[150:]])]
    assert np.mean(confidences) < 0.65


@pytest.mark.parametrize(("task", "labels"), [("similarity", (0.5, 4.5)), ("entailment", ("no", "yes"))])
def test_pair_model_matches_words_that_training_never_saw(task, labels, model_settings, tmp_path):
    rows = create_pairs(80, labels)
    run = train(task, rows[:60], tmp_path, max_steps=1, **model_settings)
    metrics = evaluate(run, rows[60:])
    assert metrics.get("accuracy", metrics.get("pearson")) > 0.94
    if task == "similarity":
        scores = [record["prediction"] for record in predict(run, rows[60:])]
        assert scores == pytest.approx([row["label"] for row in rows[60:]], abs=1)


def test_overlap_does_not_outweigh_the_network_where_the_words_predict_the_label(tmp_path):
    rng = random.Random(0)
    rows = [{"premise": row["text"], "hypothesis": create_word(rng), "label": row["label"]} for row in tiny.reviews(90)]
    model = load_model(train("entailment", rows[:60], tmp_path, max_steps=1, **SMALL), device="cpu")
    assert model.config.ngram_weight == 25 and model.score.weight.std() > model.config.initializer_range / 10


def test_linear_term_predicts_the_score_of_a_single_text(tmp_path):
    rows = [row | {"label": 40.5 if row["label"] == "good" else 10.5} for row in tiny.reviews()]
    run = train("classification", rows, tmp_path, max_steps=1, learning_rate=0, problem_type="regression", **SMALL)
    assert evaluate(run, rows)["pearson"] == pytest.approx(run.metrics["pearson"], abs=1e-4)
    high, low = (record["prediction"] for record in predict(run, ["Superbly made!", "What awfulness."]))
    assert 10 < low < high < 41 and run.metrics["pearson"] > 0.9


def test_tagger_reads_the_suffix_and_case_of_new_words(tmp_path):
    rng, forms = random.Random(0), {"VERB": "{}ing".format, "NAME": str.title, "OTHER": str}
    tags = [rng.choices(list(forms), k=4) for _ in range(80)]
    rows = [{"tokens": [forms[tag](create_word(rng)) for tag in row], "tags": row} for row in tags]
    run = train("tagging", rows[:64], tmp_path, max_steps=100, **SMALL | {"embedding_size": 64})
    assert evaluate(run, rows[64:])["accuracy"] > 0.8  # chance is a third


@pytest.mark.parametrize("settings", [{"lm_coef": 0.5}, {"bidirectional": False}])
def test_causal_model_stays_available(settings, tmp_path):
    config = load_config(train("classification", tiny.reviews(), tmp_path, max_steps=1, **SMALL | settings))
    assert (config.bidirectional, config.lm_coef, config.linear_ngram_count) == (False, 0.5, 0)


@pytest.mark.parametrize("input_type", ["text", "pair", "words"])
@pytest.mark.parametrize(("row_count", "word_count"), [(2, 1), (60, 3000), (10_000, 10), (10_000, 150)])
def test_default_duration_stays_within_the_word_budget(input_type, row_count, word_count):
    defaults = derive_bidirectional_defaults(
        DataProfile(["a " * word_count] * row_count, row_count, 5, input_type), True
    )
    trained_rows = max(defaults["epochs"] * row_count, defaults["min_steps"] * min(defaults["batch_size"], row_count))
    assert row_count <= trained_rows <= 1.5 * MAX_TRAINING_WORDS / word_count


def test_naive_bayes_is_proportional_to_scikit_learn():
    rng = np.random.default_rng(0)
    features, labels = sparse.csr_matrix(rng.random((40, 6))), np.arange(40) % 3
    weight, _ = fit_naive_bayes(features, np.eye(3, dtype=bool)[labels], like=(rng.random((6, 3)), None))
    expected = ComplementNB(alpha=0.1).fit(features, labels).feature_log_prob_.T
    assert np.corrcoef(weight.ravel(), (expected - expected.mean(axis=1, keepdims=True)).ravel())[0, 1] > 0.9999


def test_ensemble_weights_recover_those_that_generated_the_labels():
    torch.manual_seed(0)
    logits, scores = torch.randn(20_000, 3), torch.randn(2, 20_000, 3)
    labels = torch.distributions.Categorical(logits=0.5 * logits + 1.5 * scores[0]).sample()
    assert fit_ensemble_weights(logits, scores, labels, torch.ones(2)).tolist() == pytest.approx([3, 0], abs=0.2)


def test_noise_factor_is_one_without_errors_and_bounded_at_chance():
    labels = np.arange(8) % 4
    assert compute_noise_factor(labels, labels) == 1
    assert compute_noise_factor(labels % 2, labels) == pytest.approx(4)
    assert compute_noise_factor(labels * 0, labels) == compute_noise_factor(labels + 1, labels) == pytest.approx(9)


def test_pair_model_without_a_linear_term_keeps_the_intercept_in_its_bias():
    trained, config = (tiny.config("lstm", bidirectional=True, matches_pairs=True, lm_coef=0) for _ in range(2))
    trained.logit_bias = [0.0, -1.5]
    initialize_calibration(config, trained, [0, 1])
    assert config.logit_bias == [0.0, -1.5]


def test_continued_pair_model_refits_on_more_rows_and_rarely_predicts_a_rare_new_class(model_settings, tmp_path):
    first = train("entailment", create_pairs(40, "xy"), tmp_path / "first", max_steps=1, **model_settings)
    options = {"model": first, "max_steps": 1, "learning_rate": 0}
    relabeled = train("entailment", create_pairs(100, "yx", 1), tmp_path / "relabeled", **options)
    assert evaluate(relabeled, create_pairs(40, "yx", 2))["accuracy"] > 0.9
    extended = train("entailment", create_pairs(40, "xy", 1) + create_pairs(2, "zz", 3), tmp_path / "new", **options)
    assert evaluate(extended, create_pairs(40, "xy", 2))["accuracy"] > 0.9


def test_multi_label_pair_model_reports_the_metrics_of_evaluate(tmp_path):
    rows = create_pairs(50, (["x"], ["y", "z"])) + create_pairs(9, (["x", "w"], ["y"]), 1)
    run = train("entailment", rows, tmp_path, max_steps=1, ngram_weight=3, **SMALL)
    assert evaluate(run, rows)["calibration_error"] == pytest.approx(run.metrics["calibration_error"], abs=1e-4)
