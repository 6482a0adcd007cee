"""A calibrated multi-label classifier through every command and library, and the reports of `evaluate`."""

import csv
import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from PIL import Image

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.demo.views import LoadedModel, build_views
from hf_gpt1_lstm.plots.confusion import draw_confusion_matrix
from hf_gpt1_lstm.tasks.registry import load_task_model
from hf_gpt1_lstm.utils.report_tables import split_report

ROWS = [
    {"text": row["text"], "intents": ["<i>good"] * (row["label"] == "good") + ["食物"] * ("soup" in row["text"])}
    for row in tiny.reviews(160)
]
TEXTS = ["the soup was great", "the film was dull"]
VALID = [row | {"text": row["text"].removeprefix("the ")} for row in ROWS[:60]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"valid": VALID, "max_steps": 200, "eval_steps": 200, "lm_coef": 0}
    return tiny.train("classification", tmp_path_factory.mktemp("run"), data=ROWS, **settings)


def predict_probabilities(model):
    return torch.tensor([list(record["probabilities"].values()) for record in ours.predict(model, TEXTS)])


def test_saved_model_has_the_calibration_of_the_run(run):
    config = transformers.AutoConfig.from_pretrained(run.out)
    assert config.problem_type == "multi_label_classification" and config.logit_temperature != 1
    assert run.metrics == pytest.approx(split_report(ours.evaluate(run, VALID))[0], abs=1e-5)
    assert [record["prediction"] for record in ours.predict(run, TEXTS)] == [["<i>good", "食物"], []]
    assert "| \\<i\\>good | " in (run.out / "README.md").read_text(encoding="utf-8")


def test_pipeline_and_export_give_the_probabilities_of_predict(run, tmp_path):
    expected, pipeline = predict_probabilities(run), transformers.pipeline("text-classification", str(run.out))
    scores = [{item["label"]: item["score"] for item in row} for row in pipeline(TEXTS, top_k=None)]
    torch.testing.assert_close(torch.tensor([[row["<i>good"], row["食物"]] for row in scores]), expected)
    session = pytest.importorskip("onnxruntime").InferenceSession(ours.export(run, tmp_path / "model.onnx").path)
    batch = pipeline.tokenizer(TEXTS, padding=True, return_tensors="np")
    [logits] = session.run(None, {entry.name: batch[entry.name] for entry in session.get_inputs()})
    torch.testing.assert_close(torch.tensor(logits).sigmoid(), expected, atol=1e-4, rtol=0)


def test_continued_training_keeps_the_calibration_and_appends_classes(tmp_path):
    settings = {"ngram_weight": 0}  # the linear term would be fitted anew
    run = tiny.train(
        "classification", tmp_path / "first", data=ROWS, valid=VALID, max_steps=20, eval_steps=20, **settings
    )
    rows = [(TEXTS[0], "<i>good|new"), (TEXTS[1], "")]
    continued = ours.train(
        "classification", rows, tmp_path / "second", model=run, max_steps=1, learning_rate=0, **settings
    )
    torch.testing.assert_close(predict_probabilities(continued)[:, :2], predict_probabilities(run))
    assert list(continued.details["per_class"]) == ["<i>good", "食物", "new"]


def test_trainer_trains_on_the_calibrated_logits(run, tmp_path):
    _, model, tokenizer = load_task_model(run)
    examples = [dict(tokenizer(text)) | {"labels": [0.0, 1.0]} for text in TEXTS]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=20, learning_rate=0.02, use_cpu=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
    targets = torch.tensor([[0.0, 1.0]] * 2)
    expected = torch.nn.functional.binary_cross_entropy(predict_probabilities(run), targets)
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(expected.item(), rel=1e-2)
    trainer.train()
    trainer.save_model()
    assert ours.evaluate(tmp_path, [(text, [0, 1]) for text in TEXTS])["exact_match"] == 1


def test_head_of_another_size_ignores_the_bias(run):
    options = {"num_labels": 3, "ignore_mismatched_sizes": True}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.out, **options)
    assert model(torch.tensor([[1, 2]])).logits.shape == (1, 3)


def test_predicted_table_is_valid_labeled_data(run, run_command):
    Path("new.txt").write_text("\n".join(TEXTS))
    assert run_command("predict", run.out, "new.txt")[1] == "<i>good|食物\n\n"
    run_command("predict", run.out, "new.txt", "--output", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.reader(file))[-3:] == ["prediction", "probability_<i>good", "probability_食物"]
    report = json.loads(run_command("evaluate", run.out, "out.csv", "--column", "label=prediction", "--json")[1])
    assert (report["exact_match"], report["row_count"]) == (1, 2)


def test_demo_lists_the_labels_that_apply(run):
    [view] = build_views(LoadedModel(*load_task_model(run)))
    assert "&lt;i&gt;good, 食物" in next(view.render(TEXTS[0])) and "No label applies" in next(view.render(TEXTS[1]))


def test_evaluate_prints_tables_and_groups_and_plots(trained, run_command):
    arguments = "evaluate", trained("classification"), "reviews.csv", "--group-by", "label", "--plots", "plots"
    output = run_command(*arguments)[1]
    assert all(text in output for text in ("(95% CI", "Majority-class baseline", "Confusion matrix", "Groups"))
    report = json.loads(run_command(*arguments, "--json")[1])
    groups = {name: (group["accuracy"], group["row_count"]) for name, group in report["groups"].items()}
    assert groups == {name: (values["recall"], values["support"]) for name, values in report["per_class"].items()}
    assert Image.open("plots/confusion_matrix.png").width > 200


def test_plot_shows_class_names_as_text_and_keeps_foreign_files(run, tmp_path):
    draw_confusion_matrix(run.details, tmp_path, "svg")
    path = tmp_path / "confusion_matrix.svg"
    assert "&lt;i&gt;good" in path.read_text(encoding="utf-8")
    path.write_text("<svg/>")
    with pytest.raises(ours.InputError, match="not a plot"):
        draw_confusion_matrix(run.details, tmp_path, "svg")
