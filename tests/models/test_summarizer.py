"""GPT-1 behind the interface of an encoder-decoder, against the language model on joined rows."""

import random

import pytest
import tiny
import torch
import transformers
from ecosystem import WORDS, Case, build_word_tokenizer
from torch.testing import assert_close

import hf_gpt1_lstm as ours


def build_summarizer(head, **fields):
    model, tokenizer = tiny.model("gpt1", head, task_format="summarization", **fields), build_word_tokenizer()
    ours.add_task_tokens(model, tokenizer)
    return model, tokenizer


def sample_texts(seed, max_length):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, max_length))) for _ in range(7)]


@pytest.mark.parametrize("n_positions", [64, 12])
def test_update_equals_that_of_the_language_model(n_positions, tmp_path):
    sources, targets = sample_texts(0, 10), sample_texts(1, 4)
    model, tokenizer = build_summarizer("ForConditionalGeneration", n_positions=n_positions)
    reference, _ = build_summarizer("ForCausalLM", n_positions=n_positions)
    joined_rows = [dict(tokenizer(*pair, truncation="only_first")) for pair in zip(sources, targets, strict=True)]
    for row in joined_rows:
        source_length = row["input_ids"].index(tiny.DELIMITER) + 1
        row["labels"] = [-100] * source_length + row["input_ids"][source_length:]
    rows = [dict(tokenizer(source, text_target=target)) for source, target in zip(sources, targets, strict=True)]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    Case(reference, tokenizer, joined_rows, collator).build_trainer(tmp_path).train()
    accumulation = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
    Case(model, tokenizer, rows, collator).build_trainer(tmp_path, **accumulation).train()
    assert_close(model.state_dict(), reference.state_dict())


def test_generate_returns_only_the_summaries():
    (model, tokenizer), (reference, _) = map(build_summarizer, ("ForConditionalGeneration", "ForCausalLM"))
    sources = sample_texts(0, 10)
    summaries = model.generate(tokenizer(sources, padding=True, return_tensors="pt").input_ids, max_length=5)
    for source, summary in zip(sources, summaries.tolist(), strict=True):
        prompt = tokenizer.encode(source)
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=5)[0, len(prompt) :].tolist()
        assert summary[: len(expected)] == expected
    assert ours.predict(model, sources) == ours.predict(reference, sources)


@pytest.mark.parametrize("source", ["keywords", "generation_config", "model"])
def test_length_options_count_summary_tokens(source):
    model, tokenizer = build_summarizer("ForConditionalGeneration")
    input_ids = tokenizer(" ".join(WORDS), return_tensors="pt").input_ids

    def count_summary_tokens(**options):
        if source == "model":
            model.generation_config = transformers.GenerationConfig(**options)
            return model.generate(input_ids).shape[1]
        model.generation_config.max_new_tokens = 9  # as `init` saves it
        options = options if source == "keywords" else {source: transformers.GenerationConfig(**options)}
        return model.generate(input_ids, **options).shape[1]

    assert count_summary_tokens(max_length=5, suppress_tokens=[tokenizer.eos_token_id]) == 5
    end_options = {"eos_token_id": tokenizer.eos_token_id, "sequence_bias": [[[tokenizer.eos_token_id], 100.0]]}
    assert count_summary_tokens(min_length=3, **end_options) == 4


def test_language_model_without_task_tokens_is_rejected():
    with pytest.raises(ValueError, match="create_checkpoint"):
        tiny.model("gpt1", "ForConditionalGeneration").generate(torch.tensor([[3, 4]]))
