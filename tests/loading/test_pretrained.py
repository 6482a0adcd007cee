"""A model loads completely and from safetensors, or not at all."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.tasks.registry import load_task_model

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
AUTO_CLASSES = {
    "lm-gpt1": transformers.AutoModelForCausalLM,
    "classification-lstm": transformers.AutoModelForSequenceClassification,
    "translation-lstm": transformers.AutoModelForSeq2SeqLM,
    "captioning-resnet": transformers.AutoModelForImageTextToText,
}


@pytest.fixture(params=AUTO_CLASSES)
def directory(request, tmp_path):
    return Path(shutil.copytree(FORMAT_1 / request.param, tmp_path / request.param))


def edit_config(directory, **fields):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | fields))


def test_truncated_weights_are_rejected(directory):
    content = (directory / "model.safetensors").read_bytes()
    for length in (0, 20, len(content) // 2, len(content) - 1):
        (directory / "model.safetensors").write_bytes(content[:length])
        with pytest.raises(ours.InputError, match="cannot be read"):
            load_task_model(directory)


def test_missing_tensor_is_rejected_by_both_loaders(directory):
    weights = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    for missing_key in (min(weights), max(weights)):
        save_file({name: weights[name] for name in weights.keys() - {missing_key}}, directory / "model.safetensors")
        with pytest.raises(ours.InputError, match="do not fit") as exception_info:
            load_task_model(directory)
        assert repr(missing_key) in str(exception_info.value)
        assert " 0 more" not in str(exception_info.value)
        with pytest.raises(OSError, match="do not fit") as exception_info:
            AUTO_CLASSES[directory.name].from_pretrained(directory)
        assert repr(missing_key) in str(exception_info.value)
        assert " 0 more" not in str(exception_info.value)


def test_mismatched_sizes_are_rejected(directory):
    edit_config(directory, vocab_size=999)
    with pytest.raises(ours.InputError, match="do not fit"):
        load_task_model(directory)


@pytest.mark.parametrize(("family", "field"), [("GPT1", "n_layer"), ("LSTM", "num_hidden_layers")])
def test_extra_layers_are_rejected(family, field, tmp_path):
    sizes = {"n_embd": 12} if family == "GPT1" else {"embedding_size": 8, "hidden_size": 8}
    config = getattr(ours, f"{family}Config")(vocab_size=9, **sizes, **{field: 2})
    getattr(ours, f"{family}ForCausalLM")(config).save_pretrained(tmp_path)
    edit_config(tmp_path, **{field: 1})
    with pytest.raises(ours.InputError, match="more layers"):
        load_task_model(tmp_path)


def test_newer_format_version_is_rejected(directory):
    edit_config(directory, format_version=99)
    with pytest.raises(ours.InputError, match="Upgrade"):
        load_task_model(directory)


def test_nothing_is_unpickled(directory, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    weights = load_file(directory / "model.safetensors")
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(weights, directory / name)
    (directory / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "target_modules": ["lm_head"]}))
    with pytest.raises(ours.InputError, match="pickled"):
        load_task_model(directory)
    (directory / "adapter_config.json").unlink()
    (directory / "model.safetensors").unlink()
    with pytest.raises(ours.InputError, match="cannot be read"):
        load_task_model(directory)
    with pytest.raises(OSError, match="safetensors"):
        AUTO_CLASSES[directory.name].from_pretrained(directory)
    edit_config(directory, transformers_weights="adapter_model.bin")
    with pytest.raises(ours.InputError, match="pickled"):
        load_task_model(directory)


def test_model_path_expands_tilde(directory, monkeypatch):
    monkeypatch.setenv("HOME", str(directory.parent))
    assert load_task_model(f"~/{directory.name}")[1].name_or_path == str(directory)
    assert ours.load_tokenizer(f"~/{directory.name}").name_or_path == str(directory)


def test_train_expands_tilde_in_model_and_recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(FORMAT_1 / "lm-lstm", tmp_path / "start")
    (tmp_path / "short.toml").write_text("max_steps = 2")
    rows = tiny.task_rows("lm")
    run = ours.train("lm", rows, "~/out", rows, "~/start", recipe="~/short.toml")
    assert run.steps == 2 and json.loads((tmp_path / "out/run.json").read_bytes())["model"] == "start"
