"""The export in transformers' own `openai-gpt` format."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, OpenAIGPTLMHeadModel, pipeline

import hf_gpt1_lstm as ours

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
SOURCE, TEXT = FORMAT_1 / "lm-gpt1", "The soup isn't great"


def test_export_loads_as_upstream_class_with_our_tokenizer(tmp_path):
    result = ours.export(SOURCE, tmp_path / "a" / "b", format="openai-gpt")
    upstream, tokenizer = AutoModelForCausalLM.from_pretrained(result.path), AutoTokenizer.from_pretrained(result.path)
    assert type(upstream) is OpenAIGPTLMHeadModel and not list(result.path.glob("*.py"))
    assert "auto_map" not in json.loads((result.path / "config.json").read_bytes())
    assert tokenizer(TEXT).input_ids == ours.load_tokenizer(SOURCE)(TEXT).input_ids
    options = {"max_new_tokens": 5, "do_sample": False}
    actual, expected = (pipeline("text-generation", str(name))("the", **options) for name in (result.path, SOURCE))
    assert actual == expected
    assert ours.score(result.path, None, [TEXT]) == ours.score(SOURCE, None, [TEXT])


@pytest.mark.parametrize("fields", [{}, {"tie_word_embeddings": False, "afn": "relu"}, {"afn": "swish"}])
@torch.no_grad()
def test_exported_logits_and_generation_match(tmp_path, fields):
    model, batch = tiny.model("gpt1", "ForCausalLM", **fields), tiny.pad(tiny.pairs(0))
    ours.export(model.train(), tmp_path, format="openai-gpt", tokenizer=ours.load_tokenizer(SOURCE))
    assert model.training
    upstream, is_token = AutoModelForCausalLM.from_pretrained(tmp_path), batch["attention_mask"].bool()
    torch.testing.assert_close(
        upstream(**batch).logits[is_token], model.eval()(**batch).logits[is_token], atol=1e-4, rtol=0
    )
    prompt = torch.tensor([[1, 2, 3]])
    assert upstream.generate(prompt, max_new_tokens=8).equal(model.generate(prompt, max_new_tokens=8))


def test_export_replaces_only_an_unedited_export(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    ours.export(SOURCE, tmp_path, format="openai-gpt")
    with pytest.raises(ours.InputError, match="overwrite=True"):
        ours.export(SOURCE, tmp_path, format="openai-gpt")
    ours.export(SOURCE, tmp_path, format="openai-gpt", overwrite=True)
    (tmp_path / "config.json").write_text("edited")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ours.InputError, match=r"config\.json exists, and is not an unedited"):
        ours.export(SOURCE, tmp_path, format="openai-gpt", overwrite=True)
    with pytest.raises(ours.InputError, match="Cannot write"):
        ours.export(SOURCE, tmp_path / "notes.txt", format="openai-gpt", overwrite=True)
    assert (
        files == {path: path.read_bytes() for path in tmp_path.iterdir()} and files[tmp_path / "notes.txt"] == b"mine"
    )


@pytest.mark.parametrize("name", ["lm-lstm", "similarity-gpt1"])
def test_export_rejects_other_models(tmp_path, name):
    with pytest.raises(ours.InputError, match="only a GPT-1 language model"):
        ours.export(FORMAT_1 / name, tmp_path / "out", format="openai-gpt")
    assert not list(tmp_path.iterdir())
