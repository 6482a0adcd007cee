"""The results of scoring."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hf_gpt1_lstm.data.readers.rows import merge_result
from hf_gpt1_lstm.utils import markup

Unit = Literal["token", "word", "region"]


class TokenProbability(NamedTuple):
    token: str
    probability: float


def convert_to_bits(logprob: float) -> float:
    """The surprisal of an event with this natural log-probability."""
    return abs(logprob) / math.log(2)


@dataclass(frozen=True)
class Span:
    """A token or a word: `text` is `line[start:end]`. The end of the sentence is an empty span."""

    text: str
    start: int
    end: int
    logprob: float  # natural log; a word's includes its boundary
    unknown: bool
    entropy: float  # in bits, of the distribution that predicts the span's first token; see `find_first_token`
    top_tokens: tuple[TokenProbability, ...] = ()  # the `top_k` most probable tokens of that distribution

    @property
    def surprisal(self) -> float:
        """In bits."""
        return convert_to_bits(self.logprob)

    def to_dict(self) -> dict[str, Any]:
        names = "text", "start", "end", "logprob", "unknown", "entropy", "surprisal"
        return {name: getattr(self, name) for name in names} | _serialize_top_tokens(self.top_tokens)


@dataclass(frozen=True)
class Score:
    """One text, or one region of a document. The fields after `per` are set only if it is."""

    text: str
    logprob: float  # natural log, summed over the tokens
    tokens: int
    unknown: int  # how many of the tokens are the vocabulary's unknown token
    spans: tuple[Span, ...] | None = None  # with `per="token"` or `per="word"`
    columns: dict[str, Any] = field(default_factory=dict, hash=False)  # of the input row
    per: Unit | None = None
    surprisal: float | None = None  # in bits, summed over the words
    entropy: float | None = None  # as for `Span`; a blank text has none
    top_tokens: tuple[TokenProbability, ...] = ()

    @property
    def perplexity(self) -> float | None:
        """Per token. A blank line has none."""
        return math.exp(min(-self.logprob / self.tokens, 700)) if self.tokens else None

    def to_dict(self) -> dict[str, Any]:
        record = {name: getattr(self, name) for name in ("text", "logprob", "tokens", "perplexity", "unknown")}
        if self.per:
            record |= {"surprisal": self.surprisal, "entropy": self.entropy} | _serialize_top_tokens(self.top_tokens)
        if self.spans is not None:
            record["spans"] = [span.to_dict() for span in self.spans]
        # A missing cell is the text "", and not a conflicting value.
        is_missing = not self.text and self.columns.get("text", "") is None
        return merge_result(self.columns | {"text": ""} if is_missing else self.columns, record, echoed=["text"])

    def _repr_html_(self) -> str:
        return str(markup.render_document(markup.render_surprisals(self)))

    def get_label(self, span: Span) -> str:
        """The span's text. An empty span is the end token, or a space that was put before the text."""
        return span.text or (markup.END_LABEL if span.start == len(self.text) else " ")


def _serialize_top_tokens(top_tokens: tuple[TokenProbability, ...]) -> dict[str, Any]:
    return {"top_tokens": [item._asdict() for item in top_tokens]} if top_tokens else {}
