"""Language modeling: predict each next token of plain text."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.batching.micro_batches import get_micro_batch_tokens
from hf_gpt1_lstm.batching.token_blocks import TokenBlockSampler, count_tokens, tokenize_corpus
from hf_gpt1_lstm.data.columns import parse_columns
from hf_gpt1_lstm.data.minimal_pairs import find_minimal_pairs, find_piped_minimal_pairs
from hf_gpt1_lstm.data.readers.arrow import load_if_on_hub
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.data.sources import TEXT_FIELD, DataSource, TextRow, collect_lines, is_pipe, read_lines
from hf_gpt1_lstm.data.splits import CorpusSplit, ReiterableLines, exclude_validation_lines, split_corpus
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.decoding import InferenceConfig
from hf_gpt1_lstm.inference.forward_passes import compute_stream_logprob
from hf_gpt1_lstm.inference.scoring import get_unknown_token_id, iter_scores
from hf_gpt1_lstm.loading.embeddings import initialize_output_bias
from hf_gpt1_lstm.loading.model_source import ModelSource, warn_on_unknown_text
from hf_gpt1_lstm.loading.pretrained import DataFormat, resolve_max_length
from hf_gpt1_lstm.models.configuration_gpt1 import GPT1Config
from hf_gpt1_lstm.models.configuration_lstm import LSTMConfig
from hf_gpt1_lstm.tasks.base import DataSplits, EncodedDataset, Metrics, Report, RunConfig, Task
from hf_gpt1_lstm.tokenization.templates import prepare_for_generation, remove_task_template
from hf_gpt1_lstm.training_config import TrainingConfig

TIE_TOLERANCE = 1e-4  # in nats: the rounding error between two scores of the same tokens

# The training stream with the count of each token id, and the validation stream.
type Dataset = EncodedDataset[tuple[np.ndarray, np.ndarray], np.ndarray]


class LanguageModeling(Task[ReiterableLines, TokenizersBackend, PreTrainedModel]):
    name = "lm"
    auto_class = AutoModelForCausalLM
    default_model = "lstm"
    metric_for_best_model = "perplexity"
    pipeline_tag = "text-generation"
    pipeline_name = "sentence-scoring"
    usage = 'print(hf_gpt1_lstm.score(name, None, ["A sentence to score."])[0].logprob)'
    specific_settings = ("sampled_softmax", "dropout_ramp_epochs")
    is_stateful: bool  # whether the hidden state is carried from one block to the next

    def supports_model(self, config: PreTrainedConfig, class_name: str) -> bool:
        is_summarizer = getattr(config, "task_format", None) == "summarization"
        return class_name.endswith(("ForCausalLM", "LMHeadModel")) and not is_summarizer

    def load_examples(
        self, source: DataSource, split: str, saved: DataFormat, settings: TrainingConfig | None
    ) -> ReiterableLines:
        data = load_if_on_hub(source.data)
        lines = ReiterableLines(lambda: read_lines(data, source.get_options(split, saved.get("columns"))))
        if is_pipe(data) or isinstance(data, Iterator):  # these can be read only once
            lines = ReiterableLines(list(lines).__iter__)
        if not any(line.strip() for line in lines):
            raise InputError(f"{source.name} has no text. Pass data with at least one non-blank line.")
        return lines

    def load_test_examples(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, source: DataSource, inference: InferenceConfig
    ) -> ReiterableLines | Rows:
        """Lines of text, which are rows if they are grouped, or minimal pairs with `is_correct`."""
        if isinstance(source.data, Iterator):  # its first row is read twice
            source = replace(source, data=list(source.data))
        if (pairs := find_minimal_pairs(source)) is None:
            lines = super().load_test_examples(model, tokenizer, source, inference)
            if (pairs := find_piped_minimal_pairs(source, lines)) is None:
                if source.group_by is None or is_pipe(source.data):
                    return lines
                saved_columns = self.get_data_format(model.config).get("columns")
                return collect_lines(source, source.get_options("test", saved_columns))
        # The two sentences are adjacent, so that their common prefix is computed once.
        texts = (TextRow(text, context) for *pair, context in zip(*pairs.values.values(), strict=True) for text in pair)
        logprobs = [score.logprob for score in iter_scores(model, tokenizer, texts, batch_size=inference.batch_size)]
        margins = np.subtract(logprobs[::2], logprobs[1::2])
        pairs.warn_affected(
            abs(margins) <= TIE_TOLERANCE, "count as wrong, since their two sentences have equal scores"
        )
        return replace(pairs, values={"is_correct": (margins > TIE_TOLERANCE).tolist()})

    def load_inputs(self, source: DataSource, config: PreTrainedConfig) -> Rows:
        raise InputError("A language model has no labels to predict. Use `score` or `generate` with it.")

    def load_splits(self, run_config: RunConfig) -> DataSplits[ReiterableLines]:
        """A corpus is streamed, and is split into blocks of lines rather than into rows."""
        name, settings = run_config.train.name, run_config.settings
        lines = self.load_examples(run_config.train, "train", {}, settings)
        if run_config.valid is None:
            split = split_corpus(name, lines, settings.valid_share, settings.seed, settings.deduplicate_validation)
        else:
            split = CorpusSplit(lines, self.load_examples(run_config.valid, "validation", {}, settings))
            if settings.deduplicate_validation:
                split = exclude_validation_lines(name, lines, split.valid)
        return DataSplits(split.train, split.valid, lines, split.duplicate_count, split.validates_on_training_data)

    def list_texts(self, lines: ReiterableLines) -> ReiterableLines:
        return lines

    def build_tokenizer(self, run_config: RunConfig, lines: ReiterableLines) -> TokenizersBackend:
        tokenizer = super().build_tokenizer(run_config, lines)
        remove_task_template(tokenizer)
        prepare_for_generation(tokenizer)
        return tokenizer

    def get_default_model_size(self, run_config: RunConfig, stream_length: int) -> dict[str, int]:
        return run_config.model_source.get_default_model_size(stream_length)

    def encode_dataset(
        self, run_config: RunConfig, splits: DataSplits[ReiterableLines], tokenizer: TokenizersBackend
    ) -> Dataset:
        model_source, directory = run_config.model_source, run_config.temporary_directory
        # A learned vocabulary's last id may be the pad token, which is neither text nor a softmax candidate.
        ends_with_pad = model_source.pretrained_config is None and tokenizer.pad_token_id == len(tokenizer) - 1
        id_count = len(tokenizer) - ends_with_pad
        train = tokenize_corpus(splits.train, tokenizer, directory / "train.tokens", id_count)
        valid = tokenize_corpus(splits.valid, tokenizer, directory / "valid.tokens", id_count)
        counts = count_tokens(train[1:], id_count)
        model_source.require_known_text(run_config.train.name, *_count_unknown_tokens(counts, tokenizer))
        size = self.get_default_model_size(run_config, len(train))
        data_format = DataFormat(columns=parse_columns(run_config.train.columns, [TEXT_FIELD]))
        config = self.build_config(run_config, tokenizer, size, {"data_format": data_format})
        summary = {"training tokens": len(train) - 1, "validation tokens": len(valid) - 1}
        summary["vocabulary entries"] = len(tokenizer)
        return EncodedDataset((train, counts), valid, tokenizer, config, (train, valid), summary)

    def build_config(
        self, run_config: RunConfig, tokenizer: TokenizersBackend, size: dict[str, int], fields: dict[str, Any]
    ) -> PreTrainedConfig:
        """Also sets `tokenizer.model_max_length`."""
        template = {"sep_token_id": tokenizer.eos_token_id, "delimiter_token_id": None, "control_token_ids": None}
        config = run_config.model_source.build_config(tokenizer, size, run_config.config_fields | template | fields)
        tokenizer.model_max_length = getattr(config, "n_positions", tokenizer.model_max_length)
        return config

    def build_model(self, run_config: RunConfig, dataset: Dataset) -> PreTrainedModel:
        model = super().build_model(run_config, dataset)
        if (bias := model.lm_head.bias) is not None:
            trained_count = run_config.model_source.pretrained_vocab_size
            offset = bias[:trained_count].logsumexp(dim=0).item() if trained_count else 0.0
            counts = torch.from_numpy(dataset.train[1]).double()
            initialize_output_bias(bias, counts, slice(trained_count, None), smoothing=1, offset=offset)
        return model

    def build_from_texts(self, run_config: RunConfig, texts: list[str]) -> tuple[PreTrainedModel, TokenizersBackend]:
        """For a pretrained model: any text is this task's examples."""
        tokenizer = self.build_tokenizer(run_config, ReiterableLines(texts.__iter__))
        config = self.build_config(run_config, tokenizer, {}, {})
        return run_config.model_source.build_model(self.auto_class, config), tokenizer

    def build_batch_sampler(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> TokenBlockSampler:
        block_length = resolve_max_length(model.config, run_config.settings.max_length)
        max_tokens = get_micro_batch_tokens(run_config.settings)
        return TokenBlockSampler(*dataset.train, block_length, max_tokens, self.is_stateful, run_config.settings)

    def build_validator(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> Callable[[], Metrics]:
        stream, segment_count = dataset.valid, min(32, 1 + len(dataset.valid) // 2000)
        # A run that resumes from 0.2.0 keeps the metrics that its log began with.
        oov_rate = _compute_oov_rate(stream, dataset.tokenizer) if run_config.settings.deduplicate_validation else {}
        return lambda: compute_perplexity(model, stream, None, segment_count) | oov_rate

    def compute_fingerprint(self, dataset: Dataset, model: PreTrainedModel) -> str:
        return "".join(hashlib.sha256(stream).hexdigest() for stream in dataset.fingerprint_data)

    def compute_metrics(
        self,
        model: PreTrainedModel,
        tokenizer: TokenizersBackend,
        examples: ReiterableLines | Rows,
        inference: InferenceConfig,
    ) -> Report:
        if isinstance(examples, Rows) and "is_correct" in examples.values:
            from hf_gpt1_lstm.metrics.intervals import compute_wilson_interval

            accuracy = sum(examples.values["is_correct"]) / len(examples)
            intervals = {"accuracy": compute_wilson_interval(accuracy, len(examples))}
            return {"accuracy": accuracy, "row_count": len(examples), "confidence_intervals": intervals}
        lines = examples.values["text"] if isinstance(examples, Rows) else examples
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            stream = tokenize_corpus(lines, tokenizer, Path(directory) / "tokens")
            warn_on_unknown_text("the data", *_count_unknown_tokens(count_tokens(stream, len(tokenizer)), tokenizer))
            metrics = compute_perplexity(model, stream, inference.batch_size) | _compute_oov_rate(stream, tokenizer)
            return metrics | {"tokens": len(stream) - 1}


class RecurrentLanguageModeling(LanguageModeling):
    config_class = LSTMConfig
    is_stateful = True

    def get_defaults(self, model_source: ModelSource) -> dict[str, Any]:
        defaults = {"epochs": 15, "max_length": 32, "sampled_softmax": 2048, "average_start": 0.5}
        defaults |= {"warmup_share": 0.02, "decay_start": 0.5, "weight_decay": 0.04, "embedding_weight_decay": 0.1}
        if model_source.pretrained_config:
            return defaults | {"learning_rate": 1e-3}
        return defaults | {"learning_rate": 6e-3, "dropout_ramp_epochs": 8, "min_steps": 200}


class TransformerLanguageModeling(LanguageModeling):
    config_class = GPT1Config
    is_stateful = False

    def get_defaults(self, model_source: ModelSource) -> dict[str, Any]:
        if model_source.pretrained_config:
            return {"batch_size": 8, "warmup_share": 0.02}
        defaults = {"epochs": 10, "batch_size": 16, "learning_rate": 1e-3, "weight_decay": 0.1, "adam_beta2": 0.98}
        return defaults | {"warmup_share": 0.1, "min_steps": 200}

    def check_settings(self, run_config: RunConfig) -> None:
        if run_config.settings.dropout_ramp_epochs:
            raise InputError("dropout_ramp_epochs is for recurrent models. Omit it for GPT-1.")

    def get_default_model_size(self, run_config: RunConfig, stream_length: int) -> dict[str, int]:
        size = super().get_default_model_size(run_config, stream_length)
        # The embeddings of positions that training never reaches would stay random.
        n_positions = run_config.settings.max_length or min(stream_length - 1, 128 if size["n_embd"] < 512 else 512)
        return size | {"n_positions": n_positions}


def compute_perplexity(
    model: PreTrainedModel, stream: np.ndarray, batch_size: int | None, segment_count: int = 1
) -> Metrics:
    mean_loss = -compute_stream_logprob(model, stream, batch_size, segment_count) / (len(stream) - 1)
    return {"perplexity": math.inf if mean_loss > 700 else math.exp(mean_loss)}


def _count_unknown_tokens(counts: np.ndarray, tokenizer: TokenizersBackend) -> tuple[int, int]:
    """The counts of unknown tokens and of all tokens, without line ends."""
    unknown_id = get_unknown_token_id(tokenizer)
    return 0 if unknown_id is None else int(counts[unknown_id]), int(counts.sum() - counts[tokenizer.eos_token_id])


def _compute_oov_rate(stream: np.ndarray, tokenizer: TokenizersBackend) -> Metrics:
    unknown_count, token_count = _count_unknown_tokens(count_tokens(stream, len(tokenizer)), tokenizer)
    return {"oov_rate": unknown_count / max(1, token_count)}
