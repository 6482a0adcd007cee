"""Writing a recognizer's hypotheses as the text that a language model was trained on.

A recognizer may write `I SAW LONDON` where the model has read `I saw London.` or `i saw london`. No setting says
which, so the model selects the format: the one under which a sample of hypotheses is the most probable.
"""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, Literal, get_args

import regex
from transformers import PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.inference.error_rates import is_unspaced
from hf_gpt1_lstm.inference.forward_passes import Window, compute_sequence_logprobs
from hf_gpt1_lstm.inference.scoring import UNKNOWN_PENALTY, get_start_token_id, get_unknown_token_id
from hf_gpt1_lstm.models.modeling_heads import BaseHead
from hf_gpt1_lstm.tokenization.encoding import UNSPACED, encode_batch, encode_with_offsets
from hf_gpt1_lstm.utils.global_state import use_eval_mode

Case = Literal["original", "lower", "upper", "sentence"]
Spacing = Literal["original", "joined", "characters", "tokenized"]

# The context grows by whole utterances up to the maximum, and is then cut to the minimum. Until then each utterance
# extends the previous one's sequence, so a model that shares prefixes reads the context only once.
MIN_CONTEXT_TOKENS, MAX_CONTEXT_TOKENS = 64, 256
MAX_CACHED_WORDS = 2**16

_SPACING_RULES = {
    "joined": (regex.compile(rf" (?=[{UNSPACED}])|(?<=[{UNSPACED}]) "), ""),
    "characters": (regex.compile(rf"[{UNSPACED}]"), r" \g<0> "),
    "tokenized": (regex.compile(r"(?i)n't\b|'(?:s|d|m|re|ll|ve)\b|(?!')\p{P}(?!\w)"), r" \g<0>"),  # as in treebanks
}
_MARK = regex.compile(r"(?!')\p{P}")
_WORD_START = regex.compile(r"(?<![\w'])\w+")  # up to an apostrophe
_SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}[\s"'\p{Pe}\p{Pf}]*$""")
_BYTE_TOKEN = regex.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class TranscriptFormat:
    case: Case = "original"
    spacing: Spacing = "original"
    full_stop: str = ""  # ends a hypothesis. Without one, the end-of-text token does.
    # How the previous utterances precede a hypothesis: not at all, in the same line, or in one line each.
    context: Literal["none", "paragraph", "lines"] = "none"


class TranscriptEncoder:
    """Encodes consecutive n-best lists for one model, and scores them."""

    def __init__(self, model: PreTrainedModel, tokenizer: TokenizersBackend, batch_size: int | None = None) -> None:
        self.model, self.tokenizer, self.batch_size = model, tokenizer, batch_size
        self.start_id, self.unknown_id = get_start_token_id(tokenizer), get_unknown_token_id(tokenizer)
        self.end_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.shares_prefixes = isinstance(model, BaseHead)
        self._characters = set("".join(tokenizer.get_vocab()))
        self._restore_case = lru_cache(MAX_CACHED_WORDS)(self._select_word_case)
        self._is_known = lru_cache(MAX_CACHED_WORDS)(self._is_in_vocabulary)

    def select_format(self, texts: Sequence[str], use_context: bool | None = None) -> TranscriptFormat:
        """The most probable format of `texts`, which are consecutive utterances. It is selected field by field."""
        full_stop = "。" if is_unspaced(texts) else "."
        full_stops = [full_stop] * self._is_known(full_stop) + [""] * bool(self.end_ids)
        # Reading the context again for each hypothesis takes several times as long, so it is not a default.
        may_use_context = self.shares_prefixes if use_context is None else use_context
        contexts = ["none"] * (not use_context) + ["lines", "paragraph"] * may_use_context
        choices: dict[str, Any] = {"case": get_args(Case), "spacing": get_args(Spacing)}
        choices |= {"full_stop": full_stops or [""], "context": contexts}
        best = TranscriptFormat(full_stop=choices["full_stop"][0])
        logprobs: dict[tuple, float] = {}  # by token ids, which many formats have in common
        for name, values in choices.items():
            formats = [replace(best, **{name: value}) for value in values]
            best = self._select_most_probable(texts, formats, logprobs)
        return best

    def _select_most_probable(
        self, texts: Sequence[str], formats: list[TranscriptFormat], logprobs: dict[tuple, float]
    ) -> TranscriptFormat:
        samples = [self.encode_lists([[text] for text in texts], candidate, [])[0] for candidate in formats]
        keys = [[(tuple(ids), context_length) for ids, context_length in sample] for sample in samples]
        if all(sample_keys == keys[0] for sample_keys in keys):
            return formats[0]
        new_keys = sorted(set(chain(*keys)) - logprobs.keys())
        logprobs |= zip(new_keys, self._sum_logprobs([(list(ids), length) for ids, length in new_keys]), strict=True)
        totals = [
            sum(map(logprobs.__getitem__, sample_keys)) + UNKNOWN_PENALTY * self._count_unknown(texts, candidate)
            for candidate, sample_keys in zip(formats, keys, strict=True)
        ]
        return formats[totals.index(max(totals))]

    def format_text(self, text: str, transcript_format: TranscriptFormat) -> str:
        text = unicodedata.normalize("NFC", text).replace("’", "'")
        text = " ".join(_MARK.sub(lambda mark: mark[0] if self._is_known(mark[0]) else " ", text).split())
        if transcript_format.case == "sentence":
            text = _WORD_START.sub(lambda word: self._restore_case(word[0]), text.lower())
            text = text[:1].upper() + text[1:]
        elif transcript_format.case != "original":
            text = text.lower() if transcript_format.case == "lower" else text.upper()
        if not _SENTENCE_END.search(text):
            text += transcript_format.full_stop
        if rule := _SPACING_RULES.get(transcript_format.spacing):
            text = " ".join(rule[0].sub(rule[1], text).split())
        return text

    def encode_lists(
        self, lists: Sequence[Sequence[str]], transcript_format: TranscriptFormat, context_ids: list[int]
    ) -> tuple[list[Window], list[int]]:
        """Each hypothesis after its context, and the context of the next list, which includes each list's first."""
        is_paragraph = transcript_format.context == "paragraph" and bool(transcript_format.full_stop)
        separator = " " if is_paragraph and transcript_format.full_stop.isascii() else ""
        texts = [
            separator * bool(index or context_ids) + self.format_text(text, transcript_format)
            for index, hypotheses in enumerate(lists)
            for text in hypotheses
        ]
        encodings, sequences = iter(encode_batch(self.tokenizer, texts)), []
        ending = [] if transcript_format.full_stop else self.end_ids
        for hypotheses in lists:
            rows = [next(encodings) for _ in hypotheses]
            sequences += [([self.start_id, *context_ids, *ids, *ending], 1 + len(context_ids)) for ids in rows]
            if transcript_format.context != "none":
                context_ids = self._truncate_context([*context_ids, *rows[0], *([] if is_paragraph else self.end_ids)])
        return sequences, context_ids

    def compute_logprobs(self, sequences: Sequence[Window]) -> list[float]:
        """<unk> stands for as many words as the vocabulary has. A larger penalty would exclude every rare name."""
        penalty = math.log(len(self.tokenizer))
        return [
            logprob - penalty * ids[context_length:].count(self.unknown_id)  # type: ignore[arg-type]
            for logprob, (ids, context_length) in zip(self._sum_logprobs(sequences), sequences, strict=True)
        ]

    def _sum_logprobs(self, sequences: Sequence[Window]) -> list[float]:
        with use_eval_mode(self.model):
            return [math.fsum(values) for values in compute_sequence_logprobs(self.model, sequences, self.batch_size)]

    def _truncate_context(self, ids: list[int]) -> list[int]:
        return ids if self.shares_prefixes and len(ids) <= MAX_CONTEXT_TOKENS else ids[-MIN_CONTEXT_TOKENS:]

    def _count_unknown(self, texts: Sequence[str], transcript_format: TranscriptFormat) -> int:
        """In characters, since one <unk> may stand for a whole line."""
        encodings = encode_with_offsets(self.tokenizer, [self.format_text(text, transcript_format) for text in texts])
        tokens = chain.from_iterable(zip(encoding.ids, encoding.offsets, strict=True) for encoding in encodings)
        return sum(stop - start for token_id, (start, stop) in tokens if token_id == self.unknown_id)

    def _encode_word(self, word: str) -> list[int]:
        return encode_batch(self.tokenizer, [word])[0]

    def _select_word_case(self, word: str) -> str:
        """Capitalize "London" and "I": each is one token, and its lowercase is none or has a higher id, so is rarer."""
        lower_ids, capital_ids = (self._encode_word(f" {spelling}") for spelling in (word, word.capitalize()))
        lower_rank, capital_rank = (
            ids[0] if len(ids) == 1 and ids != [self.unknown_id] else math.inf for ids in (lower_ids, capital_ids)
        )
        return word.capitalize() if capital_rank < lower_rank else word

    def _is_in_vocabulary(self, character: str) -> bool:
        """A byte-level vocabulary spells its entries in other characters, and has every one."""
        ids = self._encode_word(character)
        is_fallback = self.unknown_id in ids or any(map(_BYTE_TOKEN.match, self.tokenizer.convert_ids_to_tokens(ids)))
        return character in self._characters or not is_fallback
