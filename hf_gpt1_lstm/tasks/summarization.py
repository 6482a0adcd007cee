"""Summarization: by GPT-1, which continues a prompt, or by the attention seq2seq."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.batching.collators import EncodedExamples, collate_input_ids
from hf_gpt1_lstm.batching.micro_batches import get_max_batch_tokens
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.readers.rows import Rows, report_truncation
from hf_gpt1_lstm.data.sources import expand_references
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference import decoding
from hf_gpt1_lstm.inference.decoding import Hypothesis, InferenceConfig
from hf_gpt1_lstm.inference.forward_passes import iter_inference_batches
from hf_gpt1_lstm.loading.model_source import RELEASED_GPT1, ModelSource
from hf_gpt1_lstm.loading.pretrained import DataFormat, get_max_input_length
from hf_gpt1_lstm.models.configuration_gpt1 import GPT1Config
from hf_gpt1_lstm.models.losses import compute_token_logprobs
from hf_gpt1_lstm.models.modeling_utils import IGNORE_INDEX
from hf_gpt1_lstm.tasks.base import DataSplits, EncodedDataset, FineTuningTask, Metrics, Record, RunConfig
from hf_gpt1_lstm.tasks.translation import Seq2SeqTask, TextToTextTask
from hf_gpt1_lstm.tokenization.encoding import encode_texts
from hf_gpt1_lstm.tokenization.templates import CONTROL_TOKENS, DELIMITER, EXTRACT, START

MIN_BLOCKED_NGRAM_SIZE = 3  # trigram blocking is the usual choice
MAX_BLOCKED_TARGET_FRACTION = 0.01  # of the training targets, that the blocking may make impossible to generate

type Dataset = EncodedDataset[EncodedExamples, EncodedExamples]


class Summarization(TextToTextTask):
    name = "summarization"
    default_model = RELEASED_GPT1
    architectures = {**Seq2SeqTask.architectures, "gpt1": GPT1Config}
    pipeline_tag = "summarization"
    pipeline_name = "text-summarization"
    source = FieldSpec("source", aliases=("dialogue", "article", "document", "text"))
    target = FieldSpec("target", "cells", aliases=("summary", "highlights", "abstract", "tldr"))

    def compare_texts(self, predictions: list[str], references: list[list[str]]) -> Metrics:
        from hf_gpt1_lstm.metrics import compute_metric, generation

        return compute_metric(generation.Rouge, predictions, references)


class Seq2SeqSummarization(Summarization, Seq2SeqTask):
    metric_for_best_model = "rougeL"
    max_source_length, max_target_length, truncates_sources = 400, 128, True

    def get_defaults(self, model_source: ModelSource) -> dict[str, Any]:
        return super().get_defaults(model_source) | {"batch_size": 32}

    def derive_copying_fields(
        self, run_config: RunConfig, tokenizer: TokenizersBackend, rows: Rows | None
    ) -> dict[str, Any]:
        """A summary omits most literals, also if training starts from a translator."""
        return super().derive_copying_fields(run_config, tokenizer, rows) | {"known_words": "", "keeps_literals": False}

    def derive_generation_options(self, model_source: ModelSource, targets: list[list[int]]) -> dict[str, Any]:
        saved_size = decoding.load_saved_generation_config(model_source, self.name).no_repeat_ngram_size or 0
        ngram_size = max(saved_size, derive_no_repeat_ngram_size(targets))
        return {"num_beams": 4, "length_penalty": 1.0, "min_new_tokens": 1, "no_repeat_ngram_size": ngram_size}


class PromptedSummarization(Summarization, FineTuningTask):
    """A language model that is fine-tuned on `start source delimiter target extract`."""

    auto_class = AutoModelForCausalLM
    config_class = GPT1Config
    stops_early = False
    metric_for_best_model = "perplexity"  # generating every validation summary would take several times as long
    pretrained_gpt1_defaults = {"batch_size": 8, "learning_rate": 1e-4, "warmup_share": 0.03}

    def supports_model(self, config: PreTrainedConfig, class_name: str) -> bool:
        return getattr(config, "task_format", None) == self.name and not config.is_encoder_decoder

    def encode_dataset(self, run_config: RunConfig, splits: DataSplits[Rows], tokenizer: TokenizersBackend) -> Dataset:
        data_format = DataFormat(columns=splits.train.columns)
        config = self.build_config(run_config, self.list_texts(splits.train), tokenizer, {"data_format": data_format})
        train, valid = (encode_pairs(tokenizer, expand_references(rows)) for rows in (splits.train, splits.valid))
        summary = {"training rows": len(train), "validation rows": len(valid)}
        return EncodedDataset(train, valid, tokenizer, config, (train.rows, valid.rows), summary)

    def build_model(self, run_config: RunConfig, dataset: Dataset) -> PreTrainedModel:
        model = super().build_model(run_config, dataset)
        target_length = max(len(labels) - labels.count(IGNORE_INDEX) for labels in dataset.train.labels or ())
        self._update_generation_config(run_config, model, dataset.tokenizer, target_length)
        return model

    def build_from_texts(self, run_config: RunConfig, texts: list[str]) -> tuple[PreTrainedModel, TokenizersBackend]:
        model, tokenizer = super().build_from_texts(run_config, texts)
        self._update_generation_config(run_config, model, tokenizer, get_max_target_length(tokenizer.model_max_length))
        return model, tokenizer

    def _update_generation_config(
        self, run_config: RunConfig, model: PreTrainedModel, tokenizer: TokenizersBackend, target_length: int
    ) -> None:
        saved_length = decoding.load_saved_generation_config(run_config.model_source, self.name).max_new_tokens or 0
        suppress_tokens = tokenizer.convert_tokens_to_ids([START, DELIMITER])
        model.generation_config.update(max_new_tokens=max(saved_length, target_length), suppress_tokens=suppress_tokens)

    def build_validator(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> Callable[[], Metrics]:
        return lambda: {"perplexity": compute_target_perplexity(model, dataset.valid)}

    def compute_predictions(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> list[Record]:
        max_length = get_max_input_length(model, tokenizer)
        limit = min(model.generation_config.max_new_tokens or 256, get_max_target_length(max_length) + 1)
        prompts = _build_prompts(tokenizer, rows, max_length - limit - 1, [0] * len(rows))  # 1 for the end token

        def search_batch(batch: list[list[int]]) -> list[list[Hypothesis]]:
            return decoding.decode(
                model, tokenizer, collate_input_ids(batch, tokenizer.pad_token_id, "left"), inference, limit
            )

        max_tokens = get_max_batch_tokens(model.device) * 3 // 2
        results = decoding.decode_by_length(
            model, search_batch, prompts, inference, blank_length=2, max_tokens=max_tokens
        )
        return [decoding.build_prediction_record(hypotheses, inference) for hypotheses in results]


def derive_no_repeat_ngram_size(targets: list[list[int]]) -> int:
    """The smallest n such that at most `MAX_BLOCKED_TARGET_FRACTION` of `targets` repeat an n-gram."""

    def repeats_ngram(ids: list[int], size: int) -> bool:
        ngrams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
        return len(set(ngrams)) < len(ngrams)

    size, max_blocked_count = MIN_BLOCKED_NGRAM_SIZE, MAX_BLOCKED_TARGET_FRACTION * len(targets)
    while len(targets := [ids for ids in targets if repeats_ngram(ids, size)]) > max_blocked_count:
        size += 1
    return size


def get_max_target_length(max_length: int) -> int:
    """A target may take up to half of the positions."""
    if max_length < 7:
        problem = f"max_length={max_length} is too small: summarization needs 3 special tokens and 4 text tokens."
        raise InputError(f"{problem} Set max_length >= 7.")
    return (max_length - len(CONTROL_TOKENS)) // 2


def encode_pairs(tokenizer: TokenizersBackend, rows: Rows) -> EncodedExamples:
    """Only the target and its `extract` are labeled; the model derives the loss on the source itself."""
    limit, targets = get_max_target_length(tokenizer.model_max_length), encode_texts(tokenizer, rows.values["target"])
    # A truncated target would teach the model to stop early.
    indices = [index for index, ids in enumerate(targets) if len(ids) <= limit]
    if not indices:
        raise InputError(f"Every target in {rows.name} has more than {limit} tokens. Shorten them.")
    is_skipped = (len(ids) > limit for ids in targets)
    rows.warn_affected(is_skipped, f"were skipped, since their target has over {limit} tokens")
    extract: Any = tokenizer.convert_tokens_to_ids(EXTRACT)
    targets = [[*targets[index], extract] for index in indices]
    prompts = _build_prompts(tokenizer, rows.select(indices), tokenizer.model_max_length, list(map(len, targets)))
    pairs = list(zip(prompts, targets, strict=True))
    labels = [[IGNORE_INDEX] * len(prompt) + target for prompt, target in pairs]
    return EncodedExamples([[prompt + target] for prompt, target in pairs], labels, has_options=False)


def _build_prompts(
    tokenizer: TokenizersBackend, rows: Rows, max_length: int, target_lengths: list[int]
) -> list[list[int]]:
    """`start source delimiter`, with the source truncated so that the row's target fits after it."""
    start, delimiter = cast("list[int]", tokenizer.convert_tokens_to_ids([START, DELIMITER]))
    limits = [max_length - 2 - length for length in target_lengths]
    sources = list(zip(encode_texts(tokenizer, rows.values["source"]), limits, strict=True))
    report_truncation(rows, (len(ids) > limit for ids, limit in sources), max_length)
    return [[start, *ids[:limit], delimiter] for ids, limit in sources]


@torch.inference_mode()
def compute_target_perplexity(model: PreTrainedModel, examples: EncodedExamples) -> float:
    total_logprob = token_count = 0.0
    for _, batch in iter_inference_batches(model, examples, None):
        targets = batch.pop("labels")[:, 1:]
        states = model.base_model(**batch, use_cache=False).last_hidden_state[:, :-1][targets != IGNORE_INDEX]
        total_logprob += compute_token_logprobs(model.lm_head, states, targets[targets != IGNORE_INDEX]).sum().item()
        token_count += len(states)
    return math.exp(min(-total_logprob / token_count, 700))
