"""Decoding batches of inputs to text: n-best lists, their scores and their attention weights."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from tokenizers import processors
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, TokenizersBackend

from hf_gpt1_lstm.batching.collators import Batch, move_to_device, pad_sequences
from hf_gpt1_lstm.batching.micro_batches import split_micro_batches
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.beam_search import beam_search
from hf_gpt1_lstm.loading.model_names import get_loading_options, open_model
from hf_gpt1_lstm.loading.model_source import ModelSource
from hf_gpt1_lstm.models.kernels_linear import use_prepacked_weights
from hf_gpt1_lstm.tokenization.templates import EXTRACT, START, normalize_whitespace
from hf_gpt1_lstm.utils.messages import format_argument

MAX_BEAMS = 256
DEFAULT_BATCH_SIZE = 128
# These override the saved generation config.
FORCED_OPTIONS: dict[str, Any] = {"do_sample": False, "use_cache": True, "num_return_sequences": 1}
FORCED_OPTIONS |= {"cache_implementation": None, "prompt_lookup_num_tokens": None, "max_new_tokens": None}


@dataclass(frozen=True)
class InferenceConfig:
    """The options of `predict` and `evaluate`. All but `batch_size` apply only to tasks that generate text."""

    batch_size: int | None = None  # the maximum number of rows in a forward pass
    beams: int | None = None  # by default, `num_beams` of the model's generation config
    length_penalty: float | None = None
    n_best: int = 1
    alignment: bool = False  # return each prediction's attention weights
    plots: str | os.PathLike | None = None  # a directory in which to plot them
    plot_format: Literal["png", "svg"] = "png"

    def __post_init__(self) -> None:
        for name in ("batch_size", "beams", "n_best"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} is {value}, but must be at least 1.")
        if self.length_penalty is not None and not abs(self.length_penalty) <= 10:
            raise InputError(f"length_penalty is {self.length_penalty}, but must be between -10 and 10.")


@dataclass(frozen=True)
class Hypothesis:
    text: str
    ids: list[int]  # with the end token, unless the length limit was reached first
    is_complete: bool
    score: float | None = None  # log-probability / length ** length_penalty; only in n-best lists
    attention: Tensor | None = None  # (len(ids), padded encoder length); only for a row's best hypothesis


def add_end_token(tokenizer: TokenizersBackend) -> dict[str, int]:
    """Make a learned tokenizer normalize whitespace and append an end token. Returns the ids for a `DecoderConfig`."""
    normalize_whitespace(tokenizer)
    tokenizer.add_special_tokens({"bos_token": START, "eos_token": EXTRACT})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=["$A", EXTRACT], pair=["$A", "$B", EXTRACT], special_tokens=[(EXTRACT, tokenizer.eos_token_id)]
    )
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return ids | {"decoder_start_token_id": tokenizer.bos_token_id}


def load_saved_generation_config(model_source: ModelSource, task_name: str) -> GenerationConfig:
    """The generation config of a model that was trained for `task_name`; otherwise an empty one."""
    if getattr(model_source.pretrained_config, "task_format", None) == task_name:
        with open_model(model_source.name) as name, suppress(OSError):  # the file is optional
            return GenerationConfig.from_pretrained(name, **get_loading_options(name))
    return GenerationConfig()


def get_beam_count(model: PreTrainedModel, inference: InferenceConfig) -> int:
    beam_count = inference.beams or max(model.generation_config.num_beams or 1, inference.n_best)
    if inference.n_best > beam_count:
        raise InputError(f"n_best={inference.n_best} exceeds beams={beam_count}. Raise beams or lower n_best.")
    if beam_count > MAX_BEAMS:
        raise InputError(f"beams={beam_count} exceeds the limit of {MAX_BEAMS}. Lower beams or n_best.")
    return beam_count


@torch.inference_mode()
def decode(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Batch,
    inference: InferenceConfig,
    max_new_tokens: int | list[int],
    **options: Any,
) -> list[list[Hypothesis]]:
    """Each row's hypotheses, best first: up to `inference.n_best` distinct texts.

    Args:
        inputs: arguments for `generate`: an encoder's inputs, `encoder_outputs`, or left-padded prompts.
        max_new_tokens: one limit, or one for each row. A limit must not depend on the other rows of the batch.
        options: more arguments for `generate`.
    """
    inputs = move_to_device(inputs, model.device)
    prompt_length = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    encoder_outputs = inputs.get("encoder_outputs")
    row_count = len(next(iter((encoder_outputs or inputs).values())))
    length_limits = torch.tensor(max_new_tokens, device=model.device).expand(row_count)
    arguments = inputs | {"num_beams": get_beam_count(model, inference)}
    if encoder_outputs is not None:  # `generate` repeats its rows in place, so it receives a copy
        arguments["encoder_outputs"] = type(encoder_outputs)(**encoder_outputs)
    if arguments["num_beams"] == 1:
        arguments |= {"length_penalty": 1.0, "early_stopping": False}  # otherwise `generate` warns that they are unused
    elif inference.length_penalty is not None:
        arguments["length_penalty"] = inference.length_penalty
    outputs = model.generate(
        **arguments | options | FORCED_OPTIONS,
        max_length=prompt_length + int(length_limits.max()) + 1,
        custom_generate=partial(beam_search, length_limits=length_limits, best_only=inference.n_best == 1),
    )

    results = []
    for sequences, limit in zip(outputs, length_limits.tolist(), strict=True):
        by_text: dict[str, Hypothesis] = {}  # different token sequences can decode to the same text
        for score, ids in sequences:
            if not by_text or (len(by_text) < inference.n_best and score > -math.inf):
                text, reported_score = str(tokenizer.decode(ids[:-1])).strip(), score if inference.n_best > 1 else None
                by_text.setdefault(text, Hypothesis(text, ids[:limit], len(ids) <= limit, reported_score))
        results.append(list(by_text.values()))
    if inference.alignment or inference.plots is not None:
        attention = _compute_cross_attention(model, inputs, [best.ids for best, *_ in results])
        for hypotheses, weights in zip(results, attention, strict=True):
            hypotheses[0] = replace(hypotheses[0], attention=weights[: len(hypotheses[0].ids)])
    return results


def decode_by_length(
    model: PreTrainedModel,
    decode_batch: Callable[[list[list[int]]], list[list[Hypothesis]]],
    inputs: list[list[int]],
    inference: InferenceConfig,
    *,
    blank_length: int,  # an input of this length has only special tokens, and gives an empty text
    max_tokens: int,  # of a micro-batch, summed over its beams
) -> list[list[Hypothesis]]:
    """Call `decode_batch` on micro-batches of similar length, and return the results in the order of `inputs`."""
    results = [[Hypothesis("", [], True, 0.0)] for _ in inputs]
    order = sorted((i for i, ids in enumerate(inputs) if len(ids) > blank_length), key=lambda i: len(inputs[i]))
    micro_batches = split_micro_batches(
        reversed(order),
        inference.batch_size or DEFAULT_BATCH_SIZE,
        max_padded_tokens=max_tokens // get_beam_count(model, inference),
        get_shape=lambda index: (len(inputs[index]),),
    )
    with use_prepacked_weights(model):  # validated once here, rather than by each call of `generate`
        for indices in micro_batches:
            for index, hypotheses in zip(indices, decode_batch([inputs[index] for index in indices]), strict=True):
                results[index] = hypotheses
    return results


def concatenate_hypotheses(
    parts: list[list[Hypothesis]], source_lengths: list[int], join_texts: Callable[[list[str]], str], n_best: int
) -> list[Hypothesis]:
    """The best combinations of one hypothesis from each of `parts`, by the mean of their scores."""
    if len(parts) == 1:
        return parts[0]

    def compute_score(combination: list[Hypothesis]) -> float:
        return sum(hypothesis.score or 0.0 for hypothesis in combination) / len(parts)

    combinations: list[list[Hypothesis]] = [[]]
    for hypotheses in parts:
        extended = ([*combination, hypothesis] for combination in combinations for hypothesis in hypotheses)
        combinations = sorted(extended, key=compute_score, reverse=True)[:n_best]
    results = []
    for combination in combinations:
        text, ids = join_texts([part.text for part in combination]), [i for part in combination for i in part.ids]
        results.append(Hypothesis(text, ids, all(part.is_complete for part in combination), compute_score(combination)))
    weights = zip((part.attention for part in combinations[0]), source_lengths, strict=True)
    if len(blocks := [block[:, :length] for block, length in weights if block is not None]) == len(parts):
        results[0] = replace(results[0], attention=torch.block_diag(*blocks))
    return results


def build_prediction_record(hypotheses: list[Hypothesis], inference: InferenceConfig) -> dict[str, Any]:
    """The keys that the predictions of all text generation tasks have."""
    record: dict[str, Any] = {"prediction": hypotheses[0].text}
    if inference.n_best > 1:
        record["n_best"] = [{"text": hypothesis.text, "score": hypothesis.score} for hypothesis in hypotheses]
    return record


def decode_tokens(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> list[str]:
    """A display label for each token."""
    return ["</s>" if token_id == tokenizer.eos_token_id else str(tokenizer.decode([token_id])) for token_id in ids]


def _compute_cross_attention(model: Any, inputs: Batch, targets: list[list[int]]) -> Tensor:
    """A teacher-forced forward pass is simpler than tracking the weights through the reordering of beams."""
    if not model.config.is_encoder_decoder:
        raise InputError(f"Alignments and plots need an attention decoder, as from {format_argument('model', 'lstm')}.")
    decoder_input_ids = model.prepare_decoder_input_ids_from_labels(pad_sequences(targets, 0).to(model.device))
    output = model(**inputs, decoder_input_ids=decoder_input_ids, output_attentions=True)
    return output.cross_attentions[0][:, 0].float().cpu()
