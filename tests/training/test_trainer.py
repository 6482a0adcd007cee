"""transformers' `Trainer` with its default collators."""

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

from hf_gpt1_lstm import add_task_tokens, load_tokenizer


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_gradient_accumulation_over_variable_lengths_matches_single_batch(trained, family, tmp_path):
    dropouts = ["resid_pdrop", "attn_pdrop", "embd_pdrop"]
    dropouts = dropouts if family == "gpt1" else ["dropout", "embedding_dropout", "weight_dropout"]
    state_dicts, pretrained = [], trained("lm", family)
    for batch_size, accumulation in [(7, 1), (3, 3)]:
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(
            pretrained, **dict.fromkeys([*dropouts, "classifier_dropout"], 0.0)
        )
        tokenizer = load_tokenizer(pretrained)
        add_task_tokens(model, tokenizer)
        data = Dataset.from_list([{**tokenizer("the soup " * index), "label": index % 2} for index in range(7)])
        arguments = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation,
            max_steps=1,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.train()
        state_dicts.append(model.state_dict())
    assert_close(*state_dicts)
    prediction = trainer.predict(data)
    assert prediction.predictions.shape == (7, 2)
    assert prediction.metrics["test_loss"] > 0
