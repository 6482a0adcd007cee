"""Selecting from each n-best list by `score + lm_weight * logprob + word_bonus * word_count`, and tuning both."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from hf_gpt1_lstm.data.nbest import NBestLists, Utterance
from hf_gpt1_lstm.data.readers.rows import merge_result
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.error_rates import count_errors, is_unspaced, split_units
from hf_gpt1_lstm.inference.results import Record, Records
from hf_gpt1_lstm.inference.transcript_formats import TranscriptEncoder, TranscriptFormat
from hf_gpt1_lstm.tokenization.encoding import batch_by_length
from hf_gpt1_lstm.utils.messages import format_argument

logger = logging.getLogger(__name__)

DEFAULT_LM_WEIGHT, DEFAULT_WORD_BONUS = 0.5, 0.0  # for first-pass scores that are natural log-probabilities
# The grid is geometric, since first-pass scores come in any scale.
LM_WEIGHTS = np.array([0, *2 ** np.arange(-10, 7.25, 0.25)]).round(4)  # as they are printed
WORD_BONUSES = np.array([*-(2 ** np.arange(7, -7.5, -0.5)), 0, *2 ** np.arange(-7, 7.5, 0.5)]).round(4)
SMOOTHING_STEPS = 2  # the standard deviation of the Gaussian that smooths the error counts over the grid
MAX_EXCESS_ERRORS = 0.01  # of the smoothed minimum over the exact one, as a fraction
FORMAT_SAMPLE_SIZE = 16  # utterances
CHUNK_CHARACTERS = 2**16


class RescoredUtterances(Records[Record]):
    """One record for each utterance. `metrics` has the weights and, given references, the error rates."""

    metrics: dict[str, Any]

    def render_items(self) -> Iterable[str]:
        metrics = {name: value for name, value in self.metrics.items() if name != "text_format"}
        return [*Records([metrics]).render_items(), *super().render_items()]


@dataclass(frozen=True)
class RescoringOptions:
    lm_weight: float | None = None
    word_bonus: float | None = None
    context: bool | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name, minimum in ("lm_weight", 0), ("word_bonus", -math.inf), ("batch_size", 1):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and math.isfinite(value) and float(value) >= minimum):
                bound = f" of at least {minimum}" if math.isfinite(minimum) else ""
                raise InputError(f"{format_argument(name)} is {value!r}, but must be a finite number{bound}.")
        if not isinstance(self.context, bool | None):
            raise InputError(f"context is {self.context!r}, but must be True, False or None.")


@dataclass(frozen=True)
class ScoredList:
    """Each array has one entry for each hypothesis."""

    utterance: Utterance
    logprobs: np.ndarray
    word_counts: np.ndarray
    errors: np.ndarray | None
    reference_length: int

    def compute_totals(self, lm_weight: float | np.ndarray, word_bonus: float | np.ndarray) -> np.ndarray:
        """Arrays of weights broadcast against the hypotheses, which are the last axis."""
        scores = np.array([hypothesis.score for hypothesis in self.utterance.hypotheses])
        return scores + lm_weight * self.logprobs + word_bonus * self.word_counts


def iter_rescored(
    encoder: TranscriptEncoder,
    lists: NBestLists,
    tuning_lists: NBestLists | None,
    options: RescoringOptions,
    report_metrics: Callable[[dict[str, Any]], None],
) -> Iterator[Record]:
    """One record for each utterance. `report_metrics` is called after the last."""
    # Every choice is made on the tuning data, if there is any.
    sample_lists = tuning_lists or lists
    by_character = is_unspaced(utterance.hypotheses[0].text for utterance in sample_lists)
    first_texts = filter(str.strip, (utterance.hypotheses[0].text for utterance in sample_lists))
    transcript_format = encoder.select_format(list(islice(first_texts, FORMAT_SAMPLE_SIZE)), options.context)
    rate_name = "cer" if by_character else "wer"

    lm_weight = DEFAULT_LM_WEIGHT if options.lm_weight is None else options.lm_weight
    word_bonus = DEFAULT_WORD_BONUS if options.word_bonus is None else options.word_bonus
    tuning_metrics: dict[str, float] = {}
    if tuning_lists is not None:
        scored_lists = score_lists(encoder, tuning_lists, transcript_format, by_character)
        lm_weight, word_bonus, tuning_counts = tune_weights(scored_lists, options.lm_weight, options.word_bonus)
        tuning_metrics = compute_error_rates(tuning_counts, f"tuning_{rate_name}")
    elif options.lm_weight is None:
        message = "Using the default LM weight, %s, which suits scores that are log-probabilities. Tune it with %s."
        logger.warning(message, lm_weight, format_argument("tuning_data"))

    counts = Counter[str]()
    for scored in score_lists(encoder, lists, transcript_format, by_character):
        totals = scored.compute_totals(lm_weight, word_bonus)
        index = int(totals.argmax())  # a tie goes to the first pass
        hypothesis = scored.utterance.hypotheses[index]
        result = {"text": hypothesis.text, "rank": index + 1, "score": hypothesis.score}
        result |= {"logprob": float(scored.logprobs[index]), "total_score": float(totals[index])}
        counts.update(changed=int(index > 0))
        if scored.errors is not None:
            result |= {"reference": scored.utterance.reference, "errors": int(scored.errors[index])}
            counts.update(_count_baseline_errors(scored), after=int(scored.errors[index]))
        yield merge_result(hypothesis.columns, result)

    metrics = {"utterances": len(lists), "changed": counts["changed"], "lm_weight": lm_weight, "word_bonus": word_bonus}
    metrics |= compute_error_rates(counts, rate_name) | tuning_metrics
    report_metrics(metrics | {"text_format": asdict(transcript_format)})


def score_lists(
    encoder: TranscriptEncoder, utterances: Iterable[Utterance], transcript_format: TranscriptFormat, by_character: bool
) -> Iterator[ScoredList]:
    context_ids: list[int] = []
    for chunk in batch_by_length(utterances, CHUNK_CHARACTERS, _get_list_length):
        texts = [[hypothesis.text for hypothesis in utterance.hypotheses] for utterance in chunk]
        sequences, context_ids = encoder.encode_lists(texts, transcript_format, context_ids)
        logprobs = iter(encoder.compute_logprobs(sequences))
        for utterance, hypotheses in zip(chunk, texts, strict=True):
            units = [split_units(text, by_character) for text in hypotheses]
            reference = split_units(utterance.reference or "", by_character)
            errors = None if utterance.reference is None else np.array(count_errors(units, reference))
            list_logprobs = np.fromiter(logprobs, float, len(hypotheses))
            yield ScoredList(utterance, list_logprobs, np.array(list(map(len, units))), errors, len(reference))


def tune_weights(
    scored_lists: Iterable[ScoredList], lm_weight: float | None, word_bonus: float | None
) -> tuple[float, float, Counter[str]]:
    """Search the grid for each weight that is None. Also return the error counts at the result.

    The error count is a noisy step function of the weights, and its smoothed minimum does better on new data.
    """
    from scipy.ndimage import gaussian_filter

    lm_weights = LM_WEIGHTS if lm_weight is None else np.array([lm_weight])
    word_bonuses = WORD_BONUSES if word_bonus is None else np.array([word_bonus])
    errors, counts = np.zeros((len(lm_weights), len(word_bonuses))), Counter[str]()
    for scored in scored_lists:
        assert scored.errors is not None
        counts.update(_count_baseline_errors(scored))
        totals = scored.compute_totals(lm_weights[:, None, None], word_bonuses[:, None])
        errors += scored.errors[totals.argmax(axis=-1)]

    smoothed = gaussian_filter(errors, SMOOTHING_STEPS, mode="nearest").round()
    smoothed[errors > (1 + MAX_EXCESS_ERRORS) * errors.min()] = math.inf
    distances = abs(lm_weights - DEFAULT_LM_WEIGHT)[:, None] + abs(word_bonuses - DEFAULT_WORD_BONUS)  # to break ties
    row, column = np.unravel_index(np.lexsort((distances.ravel(), smoothed.ravel()))[0], errors.shape)
    counts["after"] = int(errors[row, column])
    return float(lm_weights[row]), float(word_bonuses[column]), counts


def compute_error_rates(counts: Counter[str], name: str) -> dict[str, float]:
    """In percent. There are none without a reference word."""
    length = counts["reference"]
    return {f"{name}_{key}": 100 * counts[key] / length for key in ("before", "after", "oracle") if length}


def _count_baseline_errors(scored: ScoredList) -> dict[str, int]:
    assert scored.errors is not None
    return {"before": int(scored.errors[0]), "oracle": int(scored.errors.min()), "reference": scored.reference_length}


def _get_list_length(utterance: Utterance) -> int:
    return sum(len(hypothesis.text) + 16 for hypothesis in utterance.hypotheses)  # an empty text has a context too
