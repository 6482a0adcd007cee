"""Classification from a pretrained GPT-1: the derived defaults, the paper's recipe and long texts."""

import json

import pytest
import tiny
import torch
from transformers import pipeline

from hf_gpt1_lstm import InputError, evaluate, load_model, predict, train
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.tasks.registry import TASKS
from hf_gpt1_lstm.training.run_config import resolve_run_config


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return tiny.train("lm", tmp_path_factory.mktemp("lm"), "gpt1", max_steps=5, n_layer=9, n_embd=32).out


def read_settings(run):
    return json.loads((run.out / "run.json").read_text())["settings"]


def test_classifier_drops_blocks_and_continues_with_its_head(language_model, tmp_path):
    rows = tiny.reviews()
    run = train("classification", rows, tmp_path / "first", model=language_model, ngram_weight=0, learning_rate=0.01)
    model, settings = load_model(run), read_settings(run)
    assert model.config.pool_layers and model.config.n_layer == len(model.transformer.h) < 9
    assert (settings["epochs"], settings["lm_coef"], settings["trainable_blocks"]) == (round(14 / 24**0.25), 0, 8)
    assert evaluate(run, tiny.reviews(seed=1))["accuracy"] > 0.9
    embeddings = load_model(language_model).get_input_embeddings().weight
    assert torch.equal(model.get_input_embeddings().weight[: len(embeddings)], embeddings)

    options = {"model": run, "max_steps": 1, "learning_rate": 0, "ngram_weight": 0}
    assert predict(train("classification", rows, tmp_path / "second", **options), rows) == predict(run, rows)
    unpooled = train("classification", rows, tmp_path / "third", pool_layers=False, **options)
    assert load_model(unpooled).score.in_features == 32


def test_auxiliary_loss_keeps_every_block(language_model, tmp_path):
    run = train("classification", tiny.reviews(), tmp_path, model=language_model, lm_coef=0.5, max_steps=1)
    assert load_model(run).config.n_layer == 9 and "lm_loss" in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_recipe_restores_the_paper(task, trained, tmp_path):
    run = train(task, tiny.task_rows(task), tmp_path, model=trained("lm", "gpt1"), recipe="gpt1-fine-tuning")
    config, settings = load_model(run).config, read_settings(run)
    assert (config.pool_layers, config.lm_coef, config.label_smoothing, config.read_twice) == (False, 0.5, 0, True)
    assert (settings["epochs"], settings["learning_rate"], settings["trainable_blocks"]) == (3, 6.25e-5, None)


def test_label_depends_on_text_beyond_the_positions(tmp_path):
    rows = [row | {"text": "the soup " * 20 + row["text"]} for row in tiny.reviews()]
    run = tiny.train("classification", tmp_path, "gpt1", rows, max_steps=60, pool_layers=True)
    assert load_model(run).config.n_positions < 40 and evaluate(run, rows)["accuracy"] > 0.9
    (record,), (result,) = predict(run, rows[:1]), pipeline("text-classification", str(run.out))(rows[0]["text"])
    assert result["score"] == pytest.approx(record["probabilities"][result["label"]], abs=1e-5)


def test_trainable_blocks_is_rejected_for_a_recurrent_model(tmp_path):
    with pytest.raises(InputError, match="trainable_blocks is for GPT-1"):
        tiny.train("lm", tmp_path, trainable_blocks=1)


@pytest.mark.parametrize(("names", "added_count"), [(("GreatSoup", "awful_film"), 4), (("0", "1"), 0)])
def test_class_names_are_training_rows(names, added_count, language_model, tmp_path):
    rows = [row | {"label": names[row["label"] == "bad"]} for row in tiny.reviews()]
    run_config = resolve_run_config(TASKS["classification"], DataSource(rows), None, language_model, None, {})
    components = run_config.prepare(tmp_path)
    examples, label_names = components.batch_sampler.examples, components.model.config.id2label
    assert len(examples) == len(rows) + added_count and components.summary["training rows"] == len(rows)
    texts = {"GreatSoup": "Great Soup", "awful_film": "awful film"}
    for (ids,), label in zip(examples.rows[len(rows) :], examples.labels[len(rows) :], strict=True):
        assert ids == components.tokenizer(texts[label_names[label]])["input_ids"]
