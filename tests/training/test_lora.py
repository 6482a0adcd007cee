"""LoRA as a setting of `train`."""

import json
import os
import signal
import sys

import pytest
import run_cases
import tiny
import torch
from run_cases import load_weights
from torch.testing import assert_close

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.tasks.registry import TASKS
from hf_gpt1_lstm.training.loop import TrainingStep

SETTINGS = {"lora_rank": 2, "max_steps": 8, "eval_steps": 4, "batch_size": 8, "learning_rate": 0.01, "device": "cpu"}
SETTINGS |= {"precision": "fp32"}
ADAPTED = {"gpt1": ("c_attn.weight", "c_proj.weight", "c_fc.weight"), "lstm": ("weight_ih_l0", "projection.weight")}


@pytest.fixture(scope="module", params=["gpt1", "lstm"])
def base_model(request, tmp_path_factory):
    return tiny.train("lm", tmp_path_factory.mktemp("base_model") / request.param, request.param, max_steps=10).out


def train_lora(task, base_model, out, **settings):
    return ours.train(task, tiny.task_rows(task), out, tiny.task_rows(task, 9), base_model, **SETTINGS | settings)


def test_lora_updates_only_adapters_head_and_new_embeddings(base_model, tmp_path):
    before = load_weights(train_lora("entailment", base_model, tmp_path / "start", learning_rate=0, lora_rank=0))
    after = load_weights(
        train_lora("entailment", base_model, tmp_path / "end", weight_decay=0.5, embedding_weight_decay=0.5)
    )
    assert after.keys() == before.keys()
    for name in after:
        delta = after[name] - before[name]
        if name.endswith(ADAPTED[base_model.name]):
            assert torch.linalg.matrix_rank(delta, atol=1e-5) == 2, name
        elif name.endswith(("tokens_embed.weight", "embedding.weight")):
            pretrained_vocab_size = len(load_weights(base_model)[name])
            assert not delta[:pretrained_vocab_size].any() and delta[-3:].any(dim=1).all()
        elif name == "lm_head.bias":
            assert not delta[: len(load_weights(base_model)[name])].any()
        elif not name.startswith("ngram_score."):  # the linear term is fitted after training
            assert delta.any() == (name == "score.weight"), name


def test_merged_model_matches_validated_model(base_model, tmp_path):
    extra = {"activation_checkpointing": True} if base_model.name == "gpt1" else {"optimizer": "muon"}
    run, valid = train_lora("lm", base_model, tmp_path, average_start=0.1, **extra), tiny.task_rows("lm", 9)
    assert ours.evaluate(run, valid)["perplexity"] == pytest.approx(run.metrics["perplexity"], rel=1e-4)
    assert run.metrics["perplexity"] < ours.evaluate(base_model, valid)["perplexity"]
    assert not [*tmp_path.glob("adapter*")]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_lora_resumes_bit_identically(base_model, precision, tmp_path, monkeypatch):
    settings, step = {"precision": precision, "average_start": 0.1}, TrainingStep.__call__
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            TrainingStep, "__call__", lambda *a: (a[2] == 4 and os.kill(os.getpid(), signal.SIGTERM)) or step(*a)
        )
        train_lora("similarity", base_model, tmp_path / "resumed", **settings)
    runs = [train_lora("similarity", base_model, tmp_path / name, **settings) for name in ("resumed", "uninterrupted")]
    assert_close(*map(load_weights, runs), atol=0, rtol=0)
    assert run_cases.read_log(runs[0]) == run_cases.read_log(runs[1])


def test_tagger_is_calibrated_after_merging_adapters(base_model, tmp_path):
    """A word that is a span in 40% of the rows is tagged only after calibration."""
    rows = [{"tokens": ["soup"], "tags": ["B-x" if index % 5 < 2 else "O"]} for index in range(10)]
    settings = SETTINGS | {"max_steps": 80, "eval_steps": 80, "batch_size": 10, "learning_rate": 0.03}
    # Without dropout, every seed converges to the same probability.
    types = TASKS["tagging"].resolve_model_source(base_model).get_config_types()
    settings |= {name: 0 for name, type_ in types.items() if "drop" in name and type_ is not bool}
    run = ours.train("tagging", rows, tmp_path, rows, base_model, **settings)
    assert run_cases.read_log(run)[-1]["valid_f1"] == 0
    assert run.metrics["f1"] == pytest.approx(4 / 7) == ours.evaluate(run, rows)["f1"]


def test_lora_raises_default_learning_rate_of_gpt1(base_model, tmp_path):
    ours.train("classification", tiny.reviews(), tmp_path, model=base_model, lora_rank=1, max_steps=1)
    learning_rate = json.loads((tmp_path / "run.json").read_text())["settings"]["learning_rate"]
    assert learning_rate == {"gpt1": 5e-4, "lstm": 2e-3}[base_model.name]


def test_lora_requires_pretrained_model_and_peft(base_model, tmp_path, monkeypatch):
    with pytest.raises(ours.InputError, match="needs a pretrained"):
        train_lora("lm", base_model.name, tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ours.InputError, match=r"pip install .*\[lora\]"):
        train_lora("lm", base_model, tmp_path)
