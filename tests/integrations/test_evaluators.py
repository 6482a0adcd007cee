"""`evaluate`'s evaluator, lm-evaluation-harness and minicons, against our own `evaluate` and `score`."""

import json
import math

import datasets
import evaluate
import pytest
from ecosystem import STORED, build_case, save_upstream_gpt

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.metrics.classification import Accuracy, TaggingMetrics

LANGUAGE_MODELS = pytest.mark.parametrize("name", ["GPT1ForCausalLM", "LSTMForCausalLM"])
TEXTS = ["the film was dull", "the hotel was superb", "the soup"]
QUESTIONS = [
    {"context": "the film was", "choices": ["dull", "the soup", "zebra"], "label": 0},
    {"context": "the", "choices": ["was", "hotel was poor"], "label": 1},
]


def get_model_directory(name):
    return str(STORED / f"lm-{name[:4].lower()}")


@pytest.mark.parametrize("name", ["GPT1ForSequenceClassification", "LSTMForSequenceClassification"])
def test_evaluator_supports_classifiers(name, tmp_path):
    case = build_case(f"{name}/classification")
    case.model.save_pretrained(tmp_path), case.tokenizer.save_pretrained(tmp_path)
    texts = [case.tokenizer.decode(row["input_ids"], skip_special_tokens=True) for row in case.rows]
    # Five of the seven labels are what `predict` says.
    predictions = [case.model.config.label2id[record["prediction"]] for record in ours.predict(tmp_path, texts)]
    data = datasets.Dataset.from_dict(
        {"text": texts, "label": [*predictions[:5], *(1 - label for label in predictions[5:])]}
    )
    evaluator = evaluate.evaluator("text-classification")
    actual = evaluator.compute(str(tmp_path), data, metric=Accuracy(), label_mapping=case.model.config.label2id)
    assert actual["accuracy"] == pytest.approx(5 / 7)


@pytest.mark.parametrize("name", ["GPT1ForTokenClassification", "LSTMForTokenClassification"])
def test_evaluator_supports_taggers(name, tmp_path):
    case = build_case(f"{name}/tagging", id2label={0: "O", 1: "B-x"})
    case.model.save_pretrained(tmp_path), case.tokenizer.save_pretrained(tmp_path)
    sentences = [case.tokenizer.decode(row["input_ids"], skip_special_tokens=True).split() for row in case.rows]
    rows = [{"tokens": words, "tags": ["B-x" if word < "j" else "O" for word in words]} for words in sentences]
    data = datasets.Dataset.from_list(rows)
    actual = evaluate.evaluator("token-classification").compute(
        str(tmp_path), data, metric=TaggingMetrics(), label_column="tags"
    )
    assert 0 < actual["accuracy"] == pytest.approx(ours.evaluate(tmp_path, rows)["accuracy"])


@LANGUAGE_MODELS
def test_lm_evaluation_harness(name, tmp_path, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    task_specs = {
        "cloze": (QUESTIONS, "multiple_choice", {"doc_to_text": "context", "doc_to_choice": "choices"}, "label", "acc"),
        "lines": (
            [{"text": t} for t in TEXTS],
            "loglikelihood_rolling",
            {"doc_to_text": ""},
            "text",
            "word_perplexity",
        ),
    }
    for task, (rows, output_type, fields, target, metric) in task_specs.items():
        (tmp_path / f"{task}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / f"{task}.jsonl")}}}
        scoring = {"output_type": output_type, "doc_to_target": target, "metric_list": [{"metric": metric}]}
        (tmp_path / f"{task}.yaml").write_text(
            json.dumps({"task": task, "test_split": "test"} | source | scoring | fields)
        )

    directory = get_model_directory(name)
    model = HFLM(directory, backend="causal", device="cpu", batch_size=2, max_length=8)
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    actual = lm_eval.simple_evaluate(model, tasks=list(task_specs), task_manager=manager, bootstrap_iters=0)

    logprob = sum(score.logprob for score in ours.score(directory, None, TEXTS))
    assert actual["results"]["lines"]["word_perplexity,none"] == pytest.approx(math.exp(-logprob / 10), rel=1e-4)
    # The harness puts no line end before a context, so each option is checked against the model's own loss.
    model_instance, tokenizer = model.model, model.tokenizer
    for question, sample in zip(QUESTIONS, actual["samples"]["cloze"], strict=True):
        for choice, (value, _) in zip(question["choices"], sample["filtered_resps"], strict=True):
            ids = tokenizer(f"{question['context']} {choice}", return_tensors="pt")["input_ids"]
            labels = ids.clone()
            labels[:, : len(question["context"].split())] = -100
            assert value == pytest.approx(
                -model_instance(ids, labels=labels, num_items_in_batch=1).loss.item(), abs=1e-4
            )


@LANGUAGE_MODELS
def test_minicons(name):
    scorer = pytest.importorskip("minicons.scorer").IncrementalLMScorer(get_model_directory(name))
    actual = scorer.sequence_score(TEXTS, reduction=lambda logprobs: logprobs.sum().item(), bos_token=True)
    assert actual == pytest.approx(
        [score.logprob for score in ours.score(get_model_directory(name), None, TEXTS)], abs=1e-4
    )


def test_minicons_matches_upstream_class(tmp_path):
    scorers = pytest.importorskip("minicons.scorer")
    upstream, tokenizer = save_upstream_gpt(tmp_path), ours.load_tokenizer(tmp_path)
    actual, expected = (
        scorers.IncrementalLMScorer(model, tokenizer=tokenizer).conditional_score(["i do", "so"], ["not", "it was"])
        for model in (ours.GPT1ForCausalLM.from_pretrained(tmp_path), upstream)
    )
    assert actual == pytest.approx(expected, abs=1e-4)
