"""The decoding loop that `generate` runs for `predict`. It finds the same sequences as upstream beam search.

It is faster because it reads a prompt once for all beams, and finished rows leave the batch.
R: active rows, K: beams, C: candidates, V: vocabulary.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList, generation

from hf_gpt1_lstm.errors import InputError

MIN_LENGTH_PROCESSORS = generation.MinLengthLogitsProcessor, generation.MinNewTokensLengthLogitsProcessor
SUPPRESSION_PROCESSORS = generation.NoRepeatNGramLogitsProcessor, generation.SuppressTokensLogitsProcessor
# These only lower scores, and have no per-row state. Other processors prevent pruning and shrinking the batch.
STATELESS_PROCESSORS = MIN_LENGTH_PROCESSORS + SUPPRESSION_PROCESSORS

ScoredSequences = list[tuple[float, list[int]]]  # (score, ids), best first; the last id is an end token


@dataclass
class BeamHypotheses:
    """The finished sequences of one input row."""

    max_new_tokens: int
    finished: ScoredSequences = field(default_factory=list)
    is_done: bool = False

    def add(self, score: float, ids: list[int], beam_count: int) -> None:
        if not self.is_done:
            self.finished = sorted([*self.finished, (score, ids)], key=lambda pair: -pair[0])[:beam_count]

    def can_stop_early(self, best_logprob: float, length: int, config: Any, prompt_length: int) -> bool:
        """Whether K sequences have finished and, by the rule of `early_stopping`, no active beam can replace one."""
        if len(self.finished) < config.num_beams:
            return False
        if config.num_beams == 1 or config.early_stopping is True:
            return True
        if config.early_stopping == "never" and config.length_penalty > 0:
            length = config.max_length - prompt_length
        return best_logprob / length**config.length_penalty <= self.finished[-1][0]

    def has_optimum(self, best_logprob: float, length: int, length_penalty: float) -> bool:
        """A beam's log-probability only decreases, so its final score cannot exceed `upper_bound`."""
        upper_bound = best_logprob / max(length**length_penalty, (self.max_new_tokens + 1) ** length_penalty)
        return bool(self.finished) and upper_bound <= self.finished[0][0]


def beam_search(
    model: Any,
    input_ids: Any,  # (R·K, prompt length)
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    length_limits: Tensor,  # (R,); after this many new tokens the end token is forced, with probability 1
    best_only: bool,  # whether the caller uses only the first sequence of each row
    **model_kwargs: Any,
) -> list[ScoredSequences]:
    """Each row's K best sequences, by log-probability / length ** length_penalty. With one beam it is greedy."""
    config: Any = generation_config
    if config.eos_token_id is None:
        raise InputError("The generation config has no eos_token_id. Set it to the token that ends an output.")
    beam_count, prompt_length, device = config.num_beams, input_ids.shape[1], input_ids.device
    eos_ids = torch.tensor(config.eos_token_id, device=device).flatten()
    rows = all_rows = [BeamHypotheses(limit) for limit in length_limits.tolist()]
    logprobs = torch.zeros(len(rows), beam_count, device=device)
    logprobs[:, 1:] = -torch.inf  # the beams start identical, so only the first is expanded
    can_prune = all(isinstance(processor, STATELESS_PROCESSORS) for processor in logits_processor)
    first_beams = torch.arange(0, len(input_ids), beam_count, device=device)
    model_kwargs = _select_rows(model_kwargs, first_beams)

    for length in range(1, int(length_limits.max()) + 2):
        # The first step reads each row's prompt once. Later steps read one token a beam, and the cache has the others.
        step_ids, new_length = (input_ids[first_beams], None) if length == 1 else (input_ids, 1)
        model_inputs = model.prepare_inputs_for_generation(step_ids, next_sequence_length=new_length, **model_kwargs)
        output = model(**model_inputs, return_dict=True)
        model_kwargs = model._update_model_kwargs_for_generation(output, model_kwargs, model.config.is_encoder_decoder)
        logits = output.logits[:, -1].float().contiguous()  # (R·K, V)
        del output  # the first step's logits may cover the whole prompt
        if length == 1 and beam_count > 1:
            row_indices = torch.arange(len(input_ids), device=device) // beam_count
            model_kwargs["cache"].batch_select_indices(row_indices)
            logits, model_kwargs = logits[row_indices], _select_rows(model_kwargs, row_indices)
        scores = torch.log_softmax(logits, dim=-1, out=logits) if beam_count > 1 else logits
        scores = _apply_processors(logits_processor, input_ids, scores, config.min_length or 0)
        logprobs, parents, tokens, is_eos = _select_candidates(scores, logprobs, eos_ids, length_limits < length)

        # The candidates among the best K that end are finished. The best K that do not end are the next beams.
        for index, rank in is_eos[:, :beam_count].nonzero().tolist():
            ids = [*input_ids[parents[index, rank], prompt_length:].tolist(), int(tokens[index, rank])]
            rows[index].add(float(logprobs[index, rank]) / length**config.length_penalty, ids, beam_count)
        logprobs, ranks = logprobs.masked_fill(is_eos, -torch.inf).topk(beam_count)
        parents, tokens = parents.gather(1, ranks), tokens.gather(1, ranks)  # (R, K)

        for row, logprob in zip(rows, logprobs[:, 0].tolist(), strict=True):
            row.is_done |= row.max_new_tokens < length or row.can_stop_early(logprob, length, config, prompt_length)
            row.is_done |= best_only and can_prune and row.has_optimum(logprob, length, config.length_penalty)
        if not (active := [index for index, row in enumerate(rows) if not row.is_done]):
            break
        if can_prune and len(active) <= len(rows) * 7 // 8:  # shrinking copies the cache, so it is done in bulk
            rows, length_limits = [rows[index] for index in active], length_limits[active]
            logprobs, parents, tokens = logprobs[active], parents[active], tokens[active]
            model_kwargs["cache"].batch_select_indices(parents.flatten())
            model_kwargs = _select_rows(model_kwargs, parents.flatten())
        elif beam_count > 1:
            model_kwargs["cache"].reorder_cache(parents.flatten())
        input_ids = torch.cat([input_ids[parents.flatten()], tokens.view(-1, 1)], dim=1)
    return [row.finished for row in all_rows]


def _apply_processors(processors: LogitsProcessorList, input_ids: Any, scores: Any, min_length: int) -> Tensor:
    """`processors(input_ids, scores)`, without the copies of `scores` that the common processors make."""
    for processor in processors:
        if type(processor) is generation.SuppressTokensLogitsProcessor:
            token_ids = processor.suppress_tokens
            scores.index_fill_(1, token_ids[token_ids < scores.shape[1]].long(), -torch.inf)
        elif not isinstance(processor, MIN_LENGTH_PROCESSORS) or input_ids.shape[1] <= min_length:
            scores = processor(input_ids, scores)
    return scores


def _select_candidates(
    scores: Tensor,  # (R·K, V), of each next token; overwritten
    logprobs: Tensor,  # (R, K), of each beam
    eos_ids: Tensor,
    must_end: Tensor,  # (R,)
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's best extensions, as (R, C): log-probability, parent's index in R·K, token and whether it ends."""
    scores = scores.unflatten(0, logprobs.shape)
    row_count, beam_count, vocab_size = scores.shape
    scores[must_end] = scores.new_full((vocab_size,), -torch.inf).index_fill(0, eos_ids[:1], 0)
    candidate_count = min(1 + len(eos_ids), vocab_size) * beam_count  # at least K of them do not end
    logprobs, flat_indices = scores.add_(logprobs[..., None]).flatten(1).topk(candidate_count)
    parents = flat_indices // vocab_size + beam_count * torch.arange(row_count, device=scores.device)[:, None]
    tokens = flat_indices % vocab_size
    return logprobs, parents, tokens, torch.isin(tokens, eos_ids) | must_end[:, None]


def _select_rows(value: Any, indices: Tensor) -> Any:
    if isinstance(value, dict):  # including a `ModelOutput`
        return type(value)(**{name: _select_rows(item, indices) for name, item in value.items()})
    return value[indices] if torch.is_tensor(value) else value
