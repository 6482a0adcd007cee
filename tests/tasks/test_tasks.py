"""Every task, from rows to a saved model and back."""

import json
import os
import threading

import datasets
import pytest
import tiny
import torch
from transformers import AutoTokenizer, pipeline

from hf_gpt1_lstm import InputError, add_task_tokens, evaluate, generate, load_tokenizer, predict, score, train
from hf_gpt1_lstm.metrics import compute_metric
from hf_gpt1_lstm.metrics.classification import ClassificationMetrics, Correlation, TaggingMetrics
from hf_gpt1_lstm.tasks.registry import load_task_model
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

FORMATS = ["classification", "entailment", "similarity", "multiple-choice"]


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@pytest.mark.parametrize("task", FORMATS)
def test_format_learns_and_predicts_original_label_values(trained, task, family):
    rows = tiny.task_rows(task)
    metrics = evaluate(trained(task, family), rows)
    assert metrics.get("accuracy", metrics.get("pearson")) > 0.9
    unlabeled = [{key: value for key, value in row.items() if key != "label"} for row in rows]
    predictions = [record["prediction"] for record in predict(trained(task, family), unlabeled, batch_size=5)]
    if task == "similarity":
        assert predictions == pytest.approx([row["label"] for row in rows], abs=17)  # half of the gap
    else:
        correct_count = sum(prediction == row["label"] for prediction, row in zip(predictions, rows, strict=True))
        assert correct_count / len(rows) == pytest.approx(metrics["accuracy"])


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_language_model_learns_word_order(trained, family):
    directory = trained("lm", family)
    assert evaluate(directory, tiny.task_rows("lm"))["perplexity"] < 4
    natural, shuffled = score(directory, None, ["the soup was great", "great was soup the"])
    assert natural.logprob > shuffled.logprob + 3
    assert generate(directory, "the soup", max_new_tokens=1) == "the soup was"


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@pytest.mark.parametrize("task", FORMATS)
def test_fine_tuning_starts_from_the_pretrained_weights_and_keeps_them_tied(trained, task, family, tmp_path):
    settings = {"max_steps": 1, "learning_rate": 0, "lm_coef": 0.5}
    run = train(task, tiny.task_rows(task), tmp_path, model=trained("lm", family), **settings)
    before, after = load_task_model(trained("lm", family))[1], load_task_model(run)[1]
    assert after.lm_head.weight is after.get_input_embeddings().weight
    assert after.config.vocab_size == len(load_tokenizer(run)) >= before.config.vocab_size + 3
    for name, weight in before.state_dict().items():
        assert torch.equal(after.state_dict()[name][: len(weight)], weight), name
    logged = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert logged["loss"] == pytest.approx(logged["task_loss"] + 0.5 * logged["lm_loss"], rel=1e-5)


def continue_training(task, start, rows, output_directory, **settings):
    """The models before and after a run that changes no weight."""
    run = train(task, rows, output_directory, model=start, max_steps=1, learning_rate=0, **settings)
    return load_task_model(start)[1], load_task_model(run)[1]


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}])
@pytest.mark.parametrize("task", ["classification", "entailment", "tagging"])
def test_continued_training_keeps_trained_classes_and_appends_new_ones(trained, task, settings, tmp_path):
    rows = [row for row in tiny.task_rows(task) if "bad" not in str(row)]
    new_label = {"tags": ["B-aside", "O", "O", "O"]} if task == "tagging" else {"label": "aside"}
    before, after = continue_training(task, trained(task), [*rows, rows[0] | new_label], tmp_path, **settings)
    count = before.config.num_labels
    assert after.config.id2label == before.config.id2label | {count: "B-aside" if task == "tagging" else "aside"}
    assert torch.equal(after.score.weight[:count], before.score.weight)
    if task == "tagging":  # calibration may lower the bias of O, the last of the trained tags
        assert torch.equal(after.score.bias[: count - 1], before.score.bias[:-1])


@pytest.mark.parametrize("task", ["similarity", "multiple-choice"])
def test_continued_training_keeps_a_scoring_head_and_its_scale(trained, task, tmp_path):
    rows = tiny.task_rows(task, 11)
    before, after = continue_training(task, trained(task), rows, tmp_path)
    assert torch.equal(after.score.weight, before.score.weight)
    assert (after.config.score_mean, after.config.score_std) == (before.config.score_mean, before.config.score_std)


@pytest.mark.parametrize(("names", "labels"), [(["good", "bad"], ["good", "bad"]), (["LABEL_0", "LABEL_1"], [0, 1])])
def test_continued_training_keeps_a_head_without_task_format(trained, names, labels, tmp_path):
    model = load_task_model(trained("classification"))[1]
    model.config.update({"task_format": None, "id2label": dict(enumerate(names))})
    model.save_pretrained(tmp_path / "start")
    load_tokenizer(trained("classification")).save_pretrained(tmp_path / "start")
    rows = [row | {"label": labels[index % 2]} for index, row in enumerate(tiny.reviews())]
    before, after = continue_training("classification", tmp_path / "start", rows, tmp_path / "run")
    assert torch.equal(after.score.weight, before.score.weight)
    assert list(after.config.id2label.values()) == list(map(str, labels))


@pytest.mark.parametrize("new_labels", [["mixed"], ["mixed", "spam"]])
def test_rows_of_only_new_classes_extend_the_head(trained, new_labels, tmp_path):
    rows = [row | {"label": new_labels[index % len(new_labels)]} for index, row in enumerate(tiny.reviews())]
    before, after = continue_training("classification", trained("classification"), rows, tmp_path)
    assert list(after.config.id2label.values()) == ["bad", "good", *new_labels]
    assert torch.equal(after.score.weight[:2], before.score.weight)


def test_continued_training_rejects_class_numbers_for_named_classes(trained, tmp_path):
    rows = [row | {"label": int(row["label"] == "good")} for row in tiny.reviews()]
    with pytest.raises(InputError, match="the model's labels are 'bad', 'good'"):
        continue_training("classification", trained("classification"), rows, tmp_path)


def test_head_with_placeholder_labels_is_replaced_for_named_classes(trained, tmp_path):
    model = load_task_model(trained("classification"))[1]
    model.config.id2label = {0: "LABEL_0", 1: "LABEL_1"}
    model.save_pretrained(tmp_path / "start")
    load_tokenizer(trained("classification")).save_pretrained(tmp_path / "start")
    _, after = continue_training("classification", tmp_path / "start", tiny.reviews(), tmp_path / "run")
    assert after.config.id2label == {0: "bad", 1: "good"}


def test_disjoint_tags_start_a_new_head(trained, tmp_path, caplog):
    rows = [row | {"tags": ["DET", "NOUN", "VERB", "ADJ"]} for row in tiny.task_rows("tagging")]
    _, after = continue_training("tagging", trained("tagging"), rows, tmp_path)
    assert list(after.config.id2label.values()) == ["ADJ", "DET", "NOUN", "VERB"]
    assert "its head is not kept" in caplog.text


@pytest.mark.parametrize("task", ["classification", "lm"])
def test_continued_training_extends_the_vocabulary(trained, task, tmp_path):
    rows = [row | {"text": row["text"] + " zebra"} for row in tiny.reviews()]
    before, after = continue_training(task, trained(task), rows, tmp_path)
    old_vocabulary, vocabulary = (load_tokenizer(name).get_vocab() for name in (trained(task), tmp_path))
    assert vocabulary == old_vocabulary | {"zebra": len(old_vocabulary)}
    old_rows, rows = (model.get_input_embeddings().weight.tolist() for model in (before, after))
    assert len(rows) > len(old_rows) and [row for row in rows if row in old_rows] == old_rows


@pytest.mark.parametrize(
    ("task", "row", "duplicate"),
    [
        ("classification", ("caf\u00e9 soup", "good"), (" CAFE\u0301  soup", "bad")),
        ("similarity", ("a pie", "a tart", 1.5), ("A tart", "a pie", 1.5)),
        ("multiple-choice", ("a pie", ["hot", "cold"], 0), ("a pie", ["Cold", "hot"], 1)),
        ("tagging", (["a", "pie"], ["O", "O"]), (["A", "pie"], ["O", "O"])),
    ],
)
def test_training_drops_duplicates_of_validation_rows(task, row, duplicate, tmp_path):
    rows = [tuple(row.values()) for row in tiny.task_rows(task)]
    tiny.train(task, tmp_path, data=[*rows, duplicate], valid=[row], max_steps=1)
    summary = json.loads((tmp_path / "run.json").read_text())["summary"]
    assert summary["dropped duplicates"] == 1
    assert summary["training sentences" if task == "tagging" else "training rows"] == len(rows)


def test_upstream_text_classification_pipeline_matches_predict(trained):
    directory, row = trained("entailment", "gpt1"), tiny.task_rows("entailment")[0]
    (record,) = predict(directory, datasets.Dataset.from_list([row]))
    upstream = pipeline("text-classification", model=str(directory))(
        {"text": row["premise"], "text_pair": row["hypothesis"]}
    )
    assert upstream == {
        "label": record["prediction"],
        "score": pytest.approx(max(record["probabilities"].values()), abs=1e-4),
    }
    assert AutoTokenizer.from_pretrained(directory).model_max_length == 32


def test_multiple_choice_model_stores_columns_and_label_base(tmp_path):
    rows = tiny.task_rows("multiple-choice")
    lines = [f"{row['label'] + 1},{row['context']},{','.join([*row['choices'], ''][:3])}\n" for row in rows]
    (file := tmp_path / "quiz.csv").write_text("key,stem,a,b,c\n" + "".join(lines))
    columns = {"label": "key", "context": "stem", "choices": "a,b,c"}
    run = tiny.train(
        "multiple-choice", tmp_path / "run", data=file, columns=columns, label_base=1, max_steps=60, eval_steps=60
    )
    assert evaluate(run, file)["accuracy"] == 1.0
    assert [record["prediction"] for record in predict(run, file)] == [row["label"] + 1 for row in rows]


def test_truncated_rows_are_counted(tmp_path, caplog):
    rows = [*tiny.reviews(), {"text": "the soup " * 40, "label": "bad"}]
    tiny.train("classification", tmp_path, "gpt1", rows, valid=[("the pie", "bad")], max_steps=1, max_length=32)
    assert "1 of 49 rows were truncated to 32 tokens. The first is the list, item 49." in caplog.text
    assert json.loads((tmp_path / "run.json").read_text())["summary"]["truncated rows"] == 1


def test_vocabulary_excludes_validation_data(tmp_path):
    tiny.train("lm", tmp_path, valid=["the zebra was great"] * 5, max_steps=1)
    assert "zebra" not in load_tokenizer(tmp_path).get_vocab()


@pytest.mark.parametrize("task", ["lm", "classification"])
def test_train_rejects_mostly_unknown_text(trained, task, tmp_path):
    rows = [{"text": f"很 好 吃 {number}", "label": number % 2} for number in range(20)]
    with pytest.raises(InputError, match=r"unknown to the vocabulary.*model='lstm'"):
        train(task, rows, tmp_path / "run", model=trained("lm"), extend_vocabulary=False)
    assert not (tmp_path / "run").exists()


def test_metrics_match_manual_computation():
    # 2 true positives, 1 false positive, 1 false negative, 1 true negative
    assert compute_metric(
        ClassificationMetrics, [1, 1, 1, 0, 0], [1, 1, 0, 1, 0], class_names=["no", "yes"]
    ) == pytest.approx(
        {"accuracy": 3 / 5, "f1": 2 / 3, "macro_f1": 7 / 12, "matthews": 1 / 6, "f1_no": 1 / 2, "f1_yes": 2 / 3}
    )
    assert compute_metric(ClassificationMetrics, [0, 1, 1], [0, 1, 2], class_names="abc")["f1"] == pytest.approx(
        (1 + 2 / 3 + 0) / 3
    )
    assert compute_metric(Correlation, [0, 1, 4], [0, 1, 2]) == pytest.approx({"pearson": 12 / 156**0.5, "spearman": 1})
    assert compute_metric(Correlation, [1, 1], [0, 1]) == {"pearson": 0, "spearman": 0}


def test_metrics_ignore_unicode_normalization_and_write_no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("evaluate.config.HF_METRICS_CACHE", tmp_path / "cache")
    assert compute_metric(TaggingMetrics, [["B-caf\u00e9"]], [["B-cafe\u0301"]]) == {"accuracy": 1, "f1": 1}
    assert not (tmp_path / "cache").exists()


def test_evaluate_reads_pipes_and_iterators_completely(trained, tmp_path):
    lines = tiny.task_rows("lm")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["\n".join(lines)], daemon=True).start()
    assert evaluate(trained("lm"), pipe) == evaluate(trained("lm"), iter(lines)) == evaluate(trained("lm"), lines)


@pytest.mark.parametrize(("problem_type", "metric"), [("regression", "pearson"), ("single_label_classification", "f1")])
def test_problem_type_disambiguates_integer_labels(tmp_path, problem_type, metric):
    rows = [row | {"label": number % 4} for number, row in enumerate(tiny.task_rows("similarity"))]
    with pytest.raises(InputError, match="problem_type"):
        tiny.train("similarity", tmp_path, data=rows, max_steps=1)
    assert metric in tiny.train("similarity", tmp_path, data=rows, max_steps=1, problem_type=problem_type).metrics


def test_language_model_stores_text_column(tmp_path):
    lines = tiny.task_rows("lm")
    rows = [{"text": "a title", "body": line} for line in lines]
    run = tiny.train("lm", tmp_path, data=rows, columns={"text": "body"}, max_steps=1)
    assert evaluate(run, rows) == evaluate(run, lines)


@pytest.mark.parametrize(("task", "head"), [("tagging", "ForTokenClassification"), ("summarization", "ForCausalLM")])
def test_predict_limits_input_length_without_model_max_length(task, head):
    tokenizer = build_tokenizer(tiny.task_rows("lm"), "word")
    model = tiny.model("gpt1", head, vocab_size=len(tokenizer), n_positions=32, task_format=task)
    add_task_tokens(model, tokenizer)
    tokenizer.model_max_length = 10**30
    assert len(predict(model, ["the soup " * 50], tokenizer=tokenizer)) == 1


def test_text_generation_pipeline_stops_at_n_positions(trained):
    (actual,) = pipeline("text-generation", model=str(trained("lm", "gpt1")))("the soup ", return_tensors=True)
    assert len(actual["generated_token_ids"]) == 32
