"""Scores as a tidy table, for a CSV file or a data frame."""

from collections.abc import Iterable, Iterator
from typing import Any

from hf_gpt1_lstm.data.readers.rows import merge_result
from hf_gpt1_lstm.inference.scores import Score, TokenProbability

SPAN_FIELDS = ("start", "end", "logprob", "surprisal", "entropy", "unknown")


def flatten_scores(scores: Iterable[Score]) -> Iterator[dict[str, Any]]:
    """A record of the input's columns and scalar results for each word or token, or for each score without spans."""
    for line_number, score in enumerate(scores, 1):
        if score.spans is None:
            record = score.to_dict()
            if score.top_tokens:
                del record["top_tokens"]
            yield merge_result(record, _flatten_top_tokens(score.top_tokens))
        for span in score.spans or ():
            label = {str(score.per): score.get_label(span)}
            result = {"line": line_number, **label, **{name: getattr(span, name) for name in SPAN_FIELDS}}
            yield merge_result(score.columns or {"text": score.text}, result | _flatten_top_tokens(span.top_tokens))


def _flatten_top_tokens(top_tokens: Iterable[TokenProbability]) -> dict[str, Any]:
    ranked = enumerate(top_tokens, 1)
    return {f"top_{name}_{rank}": value for rank, item in ranked for name, value in item._asdict().items()}
