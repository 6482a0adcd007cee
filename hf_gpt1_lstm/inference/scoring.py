"""Scoring and ranking texts under a causal language model."""

import logging
import math
import re
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import repeat
from typing import Any, NamedTuple, get_args

import numpy as np
import regex
from tokenizers import Encoding
from tokenizers.models import WordLevel, WordPiece
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TokenizersBackend

from hf_gpt1_lstm.data.documents import Document, group_documents, join_rows
from hf_gpt1_lstm.data.sources import DocumentColumns, TextRow, parse_document_columns
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.forward_passes import Window, compute_sequence_logprobs
from hf_gpt1_lstm.inference.scores import Score, Span, Unit, convert_to_bits
from hf_gpt1_lstm.inference.surprisal import (
    DistributionSummarizer,
    assign_word_boundaries,
    find_first_token,
    join_words,
)
from hf_gpt1_lstm.tokenization.encoding import TOKENIZED_WORD, batch_by_length, encode_with_offsets, get_unit_pattern
from hf_gpt1_lstm.tokenization.words import WORD_DELIMITER, get_separator
from hf_gpt1_lstm.utils.global_state import use_eval_mode
from hf_gpt1_lstm.utils.messages import format_argument, suggest_name

logger = logging.getLogger(__name__)

# Texts are read in chunks of this size. Prefixes are shared within a chunk.
CHUNK_CHARACTERS = 2**18
# log P(string | <unk>). P(<unk>) is the mass of all unknown strings, and often exceeds that of a known word. The
# penalty must also outweigh what <unk> gains on later tokens, so it is KenLM's floor for unknown words, 1e-100.
UNKNOWN_PENALTY = -100 * math.log(10)

# Sentence-final punctuation in any script, then closing quotes or brackets. (?r) searches from the end.
_SENTENCE_END = regex.compile(r"""(?r)\p{Sentence_Terminal}[\s"'\p{Pe}\p{Pf}]*""")


class Candidate(NamedTuple):
    score: Score
    context: str
    end_logprob: float | None  # None if the end token was not scored

    @property
    def key(self) -> tuple[str, str]:
        return self.context, " ".join(self.score.text.split())


@dataclass(frozen=True)
class ScoringOptions:
    context: str | Iterable[str] | None = None
    end: bool | None = None
    per: Unit | None = None
    document_columns: DocumentColumns = None
    top_k: int | None = None
    word_boundary: bool = True
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.per not in (None, *get_args(Unit)):
            raise InputError(f"per is {self.per!r}, but must be 'token', 'word' or 'region'.")
        for name, value in ("batch_size", self.batch_size), ("top_k", self.top_k):
            if value is not None and not (isinstance(value, int | np.integer) and value >= 1):
                raise InputError(f"{name} is {value!r}, but must be an integer of at least 1.")

    @property
    def unit(self) -> Unit | None:
        """None if only each text's total is computed, which is faster."""
        return self.per or ("region" if self.top_k or self.document_columns is not None else None)


def iter_scores(
    model: PreTrainedModel, tokenizer: TokenizersBackend, texts: Iterable[str | TextRow], **options: Any
) -> Iterator[Score]:
    """One `Score` for each text, in order, in bounded memory.

    Args:
        context: text that is read before each text but not scored: one string, or one for each text.
        end: also score the end-of-text token after each text. False by default.
        per: "token" or "word", to also return `spans`; or "region", for only each text's surprisal and entropy.
        document_columns: consecutive rows with equal values in these columns are scored as one text, with one
            `Score` for each row. The context comes before the first row, and the end token after the last.
        top_k: also return this many of the most probable tokens, at the start of each text and span.
        word_boundary: whether a word's probability includes that it ends there. True by default.
        batch_size: the maximum number of texts in a forward pass. It changes memory and speed, and no score.
    """
    candidates = _score_texts(model, tokenizer, texts, _parse_options(options))
    return (candidate.score for candidate in candidates)


def rank(
    model: PreTrainedModel, tokenizer: TokenizersBackend, candidates: Iterable[str | TextRow], **options: Any
) -> list[Score]:
    """The candidates' scores, in descending order, with a fragment after the sentence that it begins.

    Takes the options of `iter_scores`, but `end` is True by default. `end=False` sorts by log-probability alone.
    """
    if options.get("document_columns") is not None:
        raise InputError(f"Ranking compares whole texts, so {format_argument('document_columns')} does not apply.")
    if options.get("end") is None:
        options["end"] = tokenizer.eos_token_id is not None
    return sort_candidates(list(_score_texts(model, tokenizer, candidates, _parse_options(options))))


def get_start_token_id(tokenizer: PreTrainedTokenizerBase) -> int:
    start_token_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start_token_id is None:
        raise InputError("This tokenizer has neither a bos_token nor an eos_token. Load it with `load_tokenizer`.")
    return start_token_id


def get_unknown_token_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """GPT-2 names its end-of-text token as `unk_token`, although no text is unknown to it."""
    return None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id


def validate_text(text: object) -> str:
    # Python represents undecodable bytes as lone surrogates.
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise InputError(f"{text!a:.60} is not text, or holds bytes that are not UTF-8.")
    return text


def _parse_options(options: dict[str, Any]) -> ScoringOptions:
    names = [field.name for field in fields(ScoringOptions)]
    if unknown := options.keys() - names:
        raise InputError(f"There is no option {min(unknown)!r}. {suggest_name(min(unknown), names)}")
    return ScoringOptions(**options)


def _attach_contexts(texts: Iterable[str | TextRow], context: str | Iterable[str] | None) -> Iterator[TextRow]:
    name, row_count = format_argument("context"), 0
    is_shared = isinstance(context, str) or not isinstance(context, Iterable)
    contexts: Iterator[Any] = repeat(context) if is_shared else iter(context)  # type: ignore[arg-type]
    for row_count, text in enumerate([texts] if isinstance(texts, str) else texts, 1):
        row = text if isinstance(text, TextRow) else TextRow(text, location=("item", row_count))
        if (row_context := next(contexts, ...)) is ...:
            raise InputError(f"{name} has {row_count - 1} items, but there are more texts. Pass one for each text.")
        if row_context and row.context is not None:
            raise InputError(f"The data has a 'context' column, and {name} is also set. Remove one of them.")
        validate_text(row.context or row_context or "")
        validate_text(row.text)
        yield replace(row, context=row_context) if row_context else row
    if not is_shared and next(contexts, ...) is not ...:
        raise InputError(f"{name} has more items than the {row_count} texts. Pass one for each text.")


def _iter_documents(
    tokenizer: TokenizersBackend, texts: Iterable[str | TextRow], options: ScoringOptions
) -> Iterator[Document]:
    """Without `document_columns`, each text is a document."""
    rows = _attach_contexts(texts, options.context)
    # A vocabulary of tokenized text has "shot", "," and "我们", but no "shot," or "我们说".
    is_tokenized = get_unit_pattern(tokenizer) == TOKENIZED_WORD
    if column_names := parse_document_columns(options.document_columns):
        for group in group_documents(rows, column_names):
            yield join_rows(group[0].context or "", group, is_tokenized)
    else:
        for row in rows:
            context = row.context or ""
            prefix = context + get_separator(context, row.text, is_tokenized)
            yield Document(prefix + row.text, context, (row,), (len(prefix),))


def _score_texts(
    model: PreTrainedModel, tokenizer: TokenizersBackend, texts: Iterable[str | TextRow], options: ScoringOptions
) -> Iterator[Candidate]:
    scorer = _DocumentScorer(tokenizer, options)
    for chunk in batch_by_length(_iter_documents(tokenizer, texts, options), CHUNK_CHARACTERS, lambda d: len(d.text)):
        encodings = encode_with_offsets(tokenizer, [document.text for document in chunk])
        sequences = list(map(scorer.build_sequence, chunk, encodings, strict=True))
        with use_eval_mode(model):
            results = compute_sequence_logprobs(model, sequences, options.batch_size, scorer.summarizer)
        for arguments in zip(chunk, encodings, sequences, results, strict=True):
            yield from scorer.iter_candidates(*arguments)


class _DocumentScorer:
    """The steps before and after the forward pass."""

    def __init__(self, tokenizer: TokenizersBackend, options: ScoringOptions) -> None:
        self.unit, self.end = options.unit, bool(options.end)
        self.start_id, end_id = get_start_token_id(tokenizer), tokenizer.eos_token_id
        if self.end and end_id is None:
            raise InputError("This tokenizer has no eos_token, so the end of a text cannot be scored. Set end=False.")
        self.unknown_id, self.has_warned = get_unknown_token_id(tokenizer), False
        # In other vocabularies <unk> stands for characters, and one token may cover a run of them.
        self.has_unknown_words = isinstance(tokenizer.backend_tokenizer.model, WordLevel | WordPiece)
        self.summarizer, self.boundary_ids, self.skips_spaces = None, frozenset[int](), False
        if self.unit:
            self.summarizer = DistributionSummarizer(tokenizer, options.top_k or 0, options.word_boundary)
            self.boundary_ids, self.skips_spaces = self.summarizer.boundary_ids, self.summarizer.skips_spaces
        # The last word's boundary needs the distribution after it, whether or not the end token is scored.
        self.suffix = [self.start_id if end_id is None else end_id] if self.end or self.boundary_ids else []

    def build_sequence(self, document: Document, encoding: Encoding) -> Window:
        length = len(document.context)
        context_length = bisect_right(_list_token_ends(document.text, encoding), length) if length else 0
        ids = encoding.ids if document.text[length:].strip() else encoding.ids[:context_length]
        return [self.start_id, *ids, *self.suffix], 1 + context_length

    def iter_candidates(
        self, document: Document, encoding: Encoding, sequence: Window, values: np.ndarray
    ) -> Iterator[Candidate]:
        """One for each row. `values` is the sequence's result from `compute_sequence_logprobs`."""
        ids, prefix_length = sequence
        is_unknown = [token_id == self.unknown_id for token_id in ids[prefix_length:]]
        if any(is_unknown):
            values = values.astype(np.float64)
            for index, (start, stop) in enumerate(encoding.offsets[prefix_length - 1 : len(ids) - 1]):
                if is_unknown[index]:
                    penalty = UNKNOWN_PENALTY * (1 if self.has_unknown_words else max(1, stop - start))
                    values.reshape(len(values), -1)[index, 0] += penalty
        if self.summarizer is None:
            logprobs, (row,) = values.tolist(), document.rows
            score = Score(row.text, math.fsum(logprobs), len(logprobs), sum(is_unknown), None, row.columns)
            yield Candidate(score, document.context, logprobs[-1] if self.end else None)
            return

        predictions = self.summarizer.parse_predictions(values)
        text, first, token_count = document.text, prefix_length - 1, len(values) - len(self.suffix)
        offsets = encoding.offsets[: first + token_count]
        is_boundary = [token_id in self.boundary_ids for token_id in ids[prefix_length:]]
        is_boundary[token_count:] = [bool(self.boundary_ids)] * len(self.suffix)
        characters = ["", *(text[stop - 1 : stop] for _, stop in offsets)][first : first + len(values)]
        word_logprobs = assign_word_boundaries(predictions, is_boundary, characters)

        # The end token's bounds are clipped to the end of its row.
        bounds, token_ends = [*offsets[first:], (sys.maxsize, sys.maxsize)], _list_token_ends(text, encoding)[first:]
        stop = 0
        for number, (row, offset) in enumerate(zip(document.rows, document.offsets, strict=True), 1):
            start, length, has_end = stop, len(row.text), self.end and number == len(document.rows)
            if number == len(document.rows):
                stop = token_count
            elif row.text.strip():
                row_end = offset + len(row.text.rstrip())
                stop = bisect_right(token_ends, row_end, start)
                if bounds[stop][0] < row_end:
                    self._warn_of_spanning_token(row, text[slice(*bounds[stop])])
            tokens = []
            for index in range(start, stop + has_end):
                left, right = (min(max(bound - offset, 0), length) for bound in bounds[index])
                logprob, entropy, _, top_tokens = predictions[index]
                tokens.append(Span(row.text[left:right], left, right, logprob, is_unknown[index], entropy, top_tokens))
            score = self._build_score(row, tokens, word_logprobs[start : stop + has_end], has_end)
            yield Candidate(score, document.context, tokens[-1].logprob if has_end else None)

    def _warn_of_spanning_token(self, row: TextRow, token: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            message = "%s ends inside the token %r. A token that spans rows counts only in the last. Merge such rows."
            logger.warning(message, row.format_location(), token)

    def _build_score(self, row: TextRow, tokens: list[Span], word_logprobs: list[float], has_end: bool) -> Score:
        spans = None if self.unit == "region" else tuple(tokens)
        if self.unit == "word":
            end_spans = [replace(tokens[-1], logprob=word_logprobs[-1])] if has_end else []
            words = join_words(row.text, tokens[: len(tokens) - has_end], word_logprobs, self.skips_spaces)
            spans = (*words, *end_spans)
        first = find_first_token(tokens, self.skips_spaces) if tokens else None
        return Score(
            text=row.text,
            logprob=math.fsum(token.logprob for token in tokens),
            tokens=len(tokens),
            unknown=sum(token.unknown for token in tokens),
            spans=spans,
            columns=row.columns,
            per=self.unit,
            surprisal=convert_to_bits(math.fsum(word_logprobs)),
            entropy=first.entropy if first else None,
            top_tokens=first.top_tokens if first else (),
        )


def _list_token_ends(text: str, encoding: Encoding) -> list[int]:
    """Each token's end offset without its trailing space, by which ", " belongs to the text that ends in the comma."""
    return [start + (len(text[start:stop].rstrip()) or stop - start) for start, stop in encoding.offsets]


def sort_candidates(candidates: Sequence[Candidate]) -> list[Score]:
    """Sort by descending log-probability, with a fragment after its sentences and blank texts last."""
    distinct = {candidate.key: candidate for candidate in candidates}
    fragment_pairs = []
    prefixes: list[tuple[str, str]] = []  # a stack: in sorted order, a text follows all its prefixes
    for key in sorted(distinct):
        while prefixes and not (prefixes[-1][0] == key[0] and key[1].startswith(prefixes[-1][1])):
            prefixes.pop()
        fragment_pairs += [(prefix, key) for prefix in prefixes if _is_fragment(distinct[prefix], distinct[key])]
        prefixes.append(key)

    upper_bounds = dict.fromkeys(distinct, math.inf)
    for fragment, sentence in reversed(fragment_pairs):
        bound = math.nextafter(min(upper_bounds[sentence], distinct[sentence].score.logprob), -math.inf)
        upper_bounds[fragment] = min(upper_bounds[fragment], bound)

    def get_sort_key(candidate: Candidate) -> tuple[bool, float]:
        return not candidate.score.text.strip(), -min(candidate.score.logprob, upper_bounds[candidate.key])

    return [candidate.score for candidate in sorted(candidates, key=get_sort_key)]


def _is_fragment(prefix: Candidate, sentence: Candidate) -> bool:
    """Whether `prefix` stops at a word boundary of `sentence`, where the text is less likely to end."""
    length = len(prefix.key[1])
    boundary = sentence.key[1][length - 1 : length + 1]
    is_within_word = boundary.isalnum() and not WORD_DELIMITER.search(boundary)
    return not is_within_word and _get_end_probability(prefix) < min(0.5, _get_end_probability(sentence))


def _get_end_probability(candidate: Candidate) -> float:
    """Punctuation overrides the model, whose end token may mark paragraphs (GPT-1) or documents (GPT-2)."""
    if candidate.end_logprob is None or _SENTENCE_END.match(candidate.score.text):
        return 1.0
    return math.exp(candidate.end_logprob)
