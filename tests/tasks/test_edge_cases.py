"""The edge cases that docs/data.md defines, and the limits that tasks check."""

import os
import random

import pytest
import tiny
from sklearn.metrics import f1_score, matthews_corrcoef

from hf_gpt1_lstm import InputError, evaluate, generate, load_tokenizer, predict, score
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.metrics import compute_metric
from hf_gpt1_lstm.metrics.classification import ClassificationMetrics
from hf_gpt1_lstm.tasks.multiple_choice import MAX_OPTIONS
from hf_gpt1_lstm.tasks.registry import get_task
from hf_gpt1_lstm.tokenization import templates
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

TASKS = ["classification", "entailment", "similarity", "multiple-choice", "tagging", "translation", "summarization"]


def replace_first_input(row, text):
    """The row with `text` as its first input."""
    field = next(iter(row))
    return row | {field: text.split() if field == "tokens" else text}


@pytest.mark.parametrize("task", TASKS)
def test_predict_keeps_row_order_with_empty_and_unknown_texts(trained, task):
    model, (first, last) = trained(task), tiny.task_rows(task, 2)
    rows = [first, replace_first_input(first, ""), replace_first_input(first, "zebra 好吃"), first, last]
    together = [record["prediction"] for record in predict(model, rows, batch_size=2)]
    alone = [predict(model, [row])[0]["prediction"] for row in rows]
    assert together == (pytest.approx(alone, abs=1e-3) if task == "similarity" else alone)
    if task in ("tagging", "translation", "summarization"):
        assert len(together[1]) == 0


@pytest.mark.parametrize("task", [*TASKS, "lm"])
def test_single_row_is_evaluated_but_not_split(trained, task, tmp_path):
    rows = tiny.task_rows(task, 1)
    assert all(value == value for value in evaluate(trained(task), rows).values())  # no NaN
    with pytest.raises(InputError, match=r"valid|nothing to learn"):
        tiny.train(task, tmp_path, data=rows, valid_share=0.5)


def test_train_accepts_empty_text_and_last_batch_of_one_row(tmp_path):
    rows = [*tiny.reviews(8), {"text": "", "label": "bad"}]
    assert (
        tiny.train("classification", tmp_path, data=rows, valid=[("a pie", "bad")], epochs=1, min_steps=1).best_step
        == 2
    )


def test_predict_warns_on_mostly_unknown_text(trained, caplog):
    predict(trained("classification"), ["the soup was zebra"])
    assert "unknown" not in caplog.text
    predict(trained("classification"), ["the zebra 好吃 yak"])
    assert "75% of the tokens in the list are unknown" in caplog.text


def test_scores_of_empty_and_unknown_texts(trained):
    empty, unknown = score(trained("lm"), None, ["", "zebra yak"])
    assert (empty.logprob, empty.tokens, empty.perplexity) == (0, 0, None)
    assert unknown.tokens == unknown.unknown == 2


def test_generate_stops_at_n_positions_and_rejects_full_prompt(trained):
    model = trained("lm", "gpt1")
    tokenizer, positions = load_tokenizer(model), tiny.SIZES["gpt1"]["n_positions"]
    text = generate(model, "soup " * (positions - 2), min_new_tokens=2)
    assert len(tokenizer(text).input_ids) == positions
    with pytest.raises(InputError, match=f"has {positions} tokens.*{positions} positions"):
        generate(model, "soup " * positions)


def test_option_count_is_limited_to_max_options(trained):
    model = trained("multiple-choice")
    assert len(predict(model, [("the soup", ["great"] * MAX_OPTIONS)])[0]["probabilities"]) == MAX_OPTIONS
    with pytest.raises(InputError, match=f"item 1 has {MAX_OPTIONS + 1} options"):
        predict(model, [("the soup", ["great"] * (MAX_OPTIONS + 1))])


@pytest.mark.parametrize("task", ["lm", "classification"])
def test_train_rereads_file_with_unchanged_size_and_mtime(tmp_path, task):
    path = tmp_path / "a.csv"
    for word in ("soup", "stew"):
        path.write_text("text,label\n" + "".join(f"the {word} {n},{n % 2}\n" for n in range(20)))
        os.utime(path, (1, 1))
        run = tiny.train(task, tmp_path / "run", data=path, max_steps=1, overwrite=True)
        assert {"soup", "stew"} & load_tokenizer(run.out).get_vocab().keys() == {word}


@pytest.mark.parametrize("seed", range(10))
def test_classification_metrics_match_scikit_learn(seed):
    rng = random.Random(seed)
    classes = rng.randint(2, 5)
    expected = rng.choices(range(classes), k=30)
    actual = [label if rng.random() < 0.5 else rng.randrange(classes) for label in expected]
    metrics = compute_metric(ClassificationMetrics, actual, expected, class_names="abcde"[:classes])
    assert metrics["matthews"] == pytest.approx(matthews_corrcoef(expected, actual))
    assert metrics["macro_f1"] == pytest.approx(f1_score(expected, actual, average="macro"))
    assert metrics["f1"] == pytest.approx(f1_score(expected, actual, average="binary" if classes == 2 else "macro"))


@pytest.mark.parametrize("vocabulary", ["word", "char", "bpe"])
@pytest.mark.parametrize("task", ["classification", "entailment"])
def test_truncation_matches_upstream_tokenizer(task, vocabulary):
    """Long texts are cut before they are tokenized, which must change no token."""
    tokenizer, rng = build_tokenizer(tiny.task_rows("lm"), vocabulary), random.Random(0)
    templates.add_task_template(tokenizer)
    parts = [*tiny.THINGS, "好吃", ",", "x" * 300, " " * 400]
    for _ in range(25):
        length = rng.randint(5, 24)
        first = " ".join(rng.choices(parts, k=rng.choice([1, 4, 300])))
        second = rng.choice(["soup", "好吃"]) if length > 20 else "a"
        values = {"text": [first], "premise": [first], "hypothesis": [second]}
        rows = Rows("", values)
        examples, truncated = get_task(task).encode_inputs(rows, tokenizer, length)
        texts = [first] if task == "classification" else [first, second]
        assert examples.rows == [[tokenizer(*texts, truncation=True, max_length=length).input_ids]]
        assert truncated == [len(tokenizer(*texts).input_ids) > length]


def test_long_text_is_truncated_before_tokenization(trained, monkeypatch):
    lengths, original_function = [], templates.encode_batch
    monkeypatch.setattr(
        templates, "encode_batch", lambda t, texts: lengths.extend(map(len, texts)) or original_function(t, texts)
    )
    predict(trained("multiple-choice"), [("the soup " * 1_000_000, ["great", "dull"])])
    assert 0 < max(lengths) < 100_000


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_blank_option_has_zero_probability_at_any_index(trained, family):
    model, options = trained("multiple-choice", family), ["great", "dull"]
    (expected,) = predict(model, [("the soup", options)])
    records = predict(model, [("the soup", [*options[:index], " ", *options[index:]]) for index in range(3)])
    for index, record in enumerate(records):
        assert record["probabilities"].pop(index) == 0
        assert record["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    with pytest.raises(InputError, match="item 1 has 0 options"):
        predict(model, [("the soup", ["", " "])])


def test_truncated_similarity_is_symmetric(trained):
    pair = ("great soup " * 30, "dull film " * 30)
    forward, backward = predict(trained("similarity", "gpt1"), [pair, pair[::-1]])
    assert forward["prediction"] == pytest.approx(backward["prediction"], abs=1e-4)


def test_record_lists_only_the_most_probable_classes(trained, monkeypatch):
    (expected,) = predict(trained("classification"), ["the soup was great"])
    monkeypatch.setattr("hf_gpt1_lstm.tasks.classification.MAX_LISTED_CLASSES", 1)
    (record,) = predict(trained("classification"), ["the soup was great"])
    assert record["probabilities"] == {"good": expected["probabilities"]["good"]}


def test_build_tokenizer_accepts_oversized_vocab_size():
    assert len(build_tokenizer(["the cat"] * 5, "bpe", 10**11)) == len(build_tokenizer(["the cat"] * 5, "bpe", 1000))
