"""TRL's `SFTTrainer`, which replaces the model's `forward` with its own loss over the backbone."""

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.training.loss_terms import log_loss_terms


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_sft_trainer_trains_with_its_defaults(trained, tmp_path, monkeypatch, family):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    directory, texts = trained("lm", family), ["dull was the soup", "great was the great film"]
    dataset = datasets.Dataset.from_dict({"text": texts})
    arguments = SFTConfig(tmp_path, use_cpu=True, max_steps=2)
    trainer = SFTTrainer(str(directory), arguments, train_dataset=dataset, eval_dataset=dataset)
    log_loss_terms(trainer)  # its evaluation hook receives an output without logits

    batch = trainer.data_collator(list(trainer.train_dataset))
    tokenizer, initial_model = AutoTokenizer.from_pretrained(directory), AutoModelForCausalLM.from_pretrained(directory)
    assert trainer.train_dataset[0]["input_ids"] == [*tokenizer(texts[0]).input_ids, tokenizer.eos_token_id]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(initial_model(**batch).loss.item(), rel=0.02)  # in bf16

    trainer.train()
    trainer.save_model()
    with torch.no_grad():
        assert ours.load_model(tmp_path)(**batch).loss < initial_model(**batch).loss
