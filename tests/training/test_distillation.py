"""Distillation, with tiny teachers. The students' data has inverted labels, so a student shows whose it learned."""

import json
import random
import shutil
from itertools import islice

import pytest
import tiny
import torch

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.data.augmentation import iter_augmented_rows
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.tasks.classification import Classification
from hf_gpt1_lstm.tasks.registry import get_task
from hf_gpt1_lstm.training import distillation
from hf_gpt1_lstm.training.loop import TrainingStep
from hf_gpt1_lstm.training.run_config import resolve_run_config
from hf_gpt1_lstm.training.teacher import Teacher
from hf_gpt1_lstm.training_config import TrainingConfig

INVERTED = {"good": "bad", "bad": "good", 45.5: 10.25, 10.25: 45.5}


def invert_labels(rows):
    return [row | {"label": INVERTED[row["label"]]} for row in rows]


def load_splits(task, teacher, train, directory, valid=None, unlabeled=None, **settings):
    sources = [None if data is None else DataSource(data) for data in (train, valid, unlabeled)]
    run_config = resolve_run_config(get_task(task), *sources[:2], "lstm", None, {"precision": "fp32"} | settings)
    return distillation.add_teacher(run_config, teacher, sources[2], directory).load_splits()


def test_student_learns_teacher_labels_and_records_teacher(trained, tmp_path):
    teacher, rows = trained("classification", "gpt1"), invert_labels(tiny.reviews())
    unlabeled = tmp_path / "unlabeled.txt"
    unlabeled.write_text("the soup was so great\n\nthe film was so dull\n")
    settings = {
        "max_steps": 60,
        "eval_steps": 60,
        "batch_size": 16,
        "learning_rate": 0.02,
        "precision": "fp32",
        **tiny.SIZES["lstm"],
    }
    run = ours.train("classification", rows, tmp_path / "out", teacher=teacher, unlabeled_data=unlabeled, **settings)
    assert ours.evaluate(run, tiny.reviews(40, seed=5))["accuracy"] > 0.9
    assert run.metrics["accuracy"] < 0.1  # validation uses the data's labels
    record, card = json.loads((run.out / "run.json").read_text()), (run.out / "README.md").read_text()
    assert (record["model"], record["teacher"], record["summary"]["unlabeled rows"]) == ("lstm", teacher.name, 2)
    assert f"teacher, {teacher.name}" in card and str(teacher.parent) not in card + json.dumps(record)
    assert not [*run.out.glob(".*")]


@pytest.mark.parametrize("task", ["classification", "entailment", "similarity"])
def test_targets_are_teacher_predictions(task, tmp_path):
    teacher = tiny.train(task, tmp_path / "teacher", "gpt1", max_steps=5, eval_steps=5)
    splits = load_splits(task, teacher, invert_labels(tiny.task_rows(task)), tmp_path, augmented_rows=30)
    inputs = [row if len(row) > 1 else row[0] for row in get_task(task).list_inputs(splits.train)]
    records = ours.predict(teacher, inputs)
    expected = [list(record.get("probabilities", {0: record["prediction"]}).values()) for record in records]
    assert len(inputs) > 48
    torch.testing.assert_close(torch.tensor(splits.soft_labels.targets), torch.tensor(expected), atol=1e-4, rtol=1e-4)
    run = tiny.train(task, tmp_path / "out", teacher=teacher, max_steps=1, augmented_rows=0)
    assert run.steps == 1


def test_multi_label_targets_follow_student_label_order(tmp_path):
    rows = [row | {"label": [row["label"], *["food"] * ("soup" in row["text"])]} for row in tiny.reviews()]
    teacher = tiny.train("classification", tmp_path / "teacher", "gpt1", rows, max_steps=5).out
    config = json.loads((teacher / "config.json").read_text())
    config |= {"id2label": {0: "good", 1: "bad", 2: "food"}, "label2id": {"good": 0, "bad": 1, "food": 2}}
    (teacher / "config.json").write_text(json.dumps(config))
    splits = load_splits("classification", teacher, rows, tmp_path, augmented_rows=5)
    records = ours.predict(teacher, splits.train.values["text"])
    expected = [[record["probabilities"][name] for name in ("bad", "food", "good")] for record in records]
    torch.testing.assert_close(torch.tensor(splits.soft_labels.targets), torch.tensor(expected))
    assert list(map(set, splits.train.values["label"])) == [set(record["prediction"]) for record in records]
    assert tiny.train("classification", tmp_path / "out", data=rows, teacher=teacher, max_steps=1).steps == 1


def test_validation_rows_and_their_variants_are_never_trained_on(trained, tmp_path):
    valid = [{"text": "zebra crossing ahead", "label": "good"}, {"text": "was great", "label": "good"}]
    unlabeled = ["Zebra crossing ahead.", "the lesson was truly dull"]
    teacher = trained("classification", "gpt1")
    texts = load_splits("classification", teacher, tiny.reviews(), tmp_path, valid, unlabeled).train.values["text"]
    assert "was great" not in texts and "was dull" in texts  # both are spans of training rows
    assert not any("ebra" in text or "crossing" in text for text in texts)
    assert sum("truly" in text for text in texts) > 1


def test_word_limits_bound_teacher_work(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "MAX_RELABELED_WORDS", 42)
    monkeypatch.setattr(distillation, "MAX_AUGMENTED_WORDS", 100)
    rows = invert_labels(tiny.reviews())
    train = load_splits("classification", trained("classification", "gpt1"), rows, tmp_path).train
    assert sum(label != row["label"] for label, row in zip(train.values["label"], rows, strict=False)) == 42 // 4
    assert 0 < sum(len(text.split()) for text in train.values["text"][len(rows) :]) <= 100


def test_resumed_run_reuses_teacher_logits_and_matches_unbroken_run(trained, tmp_path, monkeypatch):
    teacher = shutil.copytree(trained("classification", "gpt1"), tmp_path / "teacher")

    def train(name, **settings):
        settings = {"teacher": teacher, "max_steps": 6, "save_steps": 2} | settings
        return (tiny.train("classification", tmp_path / name, **settings).out / "model.safetensors").read_bytes()

    expected, update = train("unbroken"), TrainingStep.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainingStep, "__call__", lambda *arguments: 1 / 0 if arguments[2] == 5 else update(*arguments))
        train("resumed")
    with pytest.raises(ours.InputError, match="teacher was teacher and is now None"):
        train("resumed", teacher=None)
    config = (teacher / "config.json").read_text()
    (teacher / "config.json").write_text(json.dumps(json.loads(config) | {"logit_temperature": 7.0}))
    with pytest.raises(ours.InputError, match="differs from this one"):
        train("resumed")
    (teacher / "config.json").write_text(config)
    monkeypatch.setattr(Classification, "run_model", None)
    assert train("resumed") == expected


def test_invalid_teacher_is_rejected_without_writing(trained, tmp_path):
    teacher, rows = trained("classification", "gpt1"), tiny.reviews()
    other_labels = [row | {"label": row["label"].replace("bad", "poor")} for row in rows]
    label_lists = [row | {"label": [row["label"], "review"]} for row in rows]
    for task, data, options, message in [
        ("tagging", None, {"teacher": teacher}, "applies to the tasks classification, entailment, similarity"),
        ("entailment", None, {"teacher": teacher}, "is a model for the task classification"),
        ("classification", None, {"teacher": "gpt1"}, "untrained architecture"),
        ("classification", None, {"teacher": ours.load_model(teacher)}, "must be a directory or a Hub id"),
        ("classification", None, {"unlabeled_data": ["text"]}, "Add .*teacher"),
        ("classification", other_labels, {"teacher": teacher}, "has 'poor'; only the teacher has 'bad'"),
        ("classification", label_lists, {"teacher": teacher}, "predicts one class a row, but .* several labels"),
    ]:
        with pytest.raises(ours.InputError, match=message):
            tiny.train(task, tmp_path / "out", data=data, **options)
        assert not [*tmp_path.iterdir()]


def test_neighbors_have_most_similar_embeddings(trained):
    task = get_task("classification")
    teacher = Teacher(task, task.resolve_model_source(trained("classification", "gpt1")), TrainingConfig())
    soup, film = teacher.tokenizer.convert_tokens_to_ids(["soup", "film"])
    embeddings = teacher.model.get_input_embeddings().weight.data
    embeddings[film] = embeddings[soup] + 0.1 * embeddings[film]
    neighbors = teacher.find_neighbors(["soup", "unseen"])
    assert list(neighbors) == ["soup"] and neighbors["soup"][0] == "film"
    assert all(word.isalpha() and word != "soup" for word in neighbors["soup"])


@pytest.mark.parametrize("separator", [" ", ""])
def test_augmentation_edits_one_text_with_whole_words(separator):
    rng, words = random.Random(0), ["ab", "cd", "ef", "gh"] if separator else list("很快好吃")
    rows = [(separator.join(rng.choices(words, k=rng.randint(0, 6))), f"{index}") for index in range(20)]
    replacement = "zz" if separator else "差"
    variants = list(islice(iter_augmented_rows(rows, {words[0]: [replacement]}, 1), 2000))
    assert variants == list(islice(iter_augmented_rows(rows, {words[0]: [replacement]}, 1), 2000))
    used_words = {word for text, _ in variants for word in (text.split() if separator else text.replace(" ", ""))}
    assert used_words == {*words, replacement} and len(set(variants)) > 200
    assert all(any(first == row[0] or second == row[1] for row in rows) for first, second in variants)
