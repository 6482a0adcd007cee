"""The conventions of our tokenizers, and encoding any amount of text in bounded memory."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import regex
from tokenizers import AddedToken, Encoding, Tokenizer, processors
from transformers import TokenizersBackend

from hf_gpt1_lstm.models.source_spans import UNSPACED

UNKNOWN = "<unk>"
LINE_END = "\n"
PAD = "<|pad|>"
LETTER = rf"(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}]"
TOKENIZED_WORD = r"\S+"

MAX_CHUNK_CHARACTERS = 1 << 14
BATCH_CHARACTERS = 1 << 19

# Everything before the last space between two words or, if there is none, before the last whitespace.
_CHUNK_PATTERNS = (regex.compile(rf".*{LETTER}(?= {LETTER})"), regex.compile(r".*\S(?=\s)"))


def wrap_backend(backend: Tokenizer, line_end: str = LINE_END, **settings: Any) -> TokenizersBackend:
    """Make a transformers tokenizer that adds no ids to a text, and whose line end both starts and ends a text."""
    backend.add_special_tokens([UNKNOWN])
    # An eos_token is always special, and pipelines skip special tokens, which would concatenate all lines.
    # But a token is decoded in its normalized form, and skipped only if that form is a special token.
    # So each of our normalizers rewrites the line end.
    backend.add_special_tokens([AddedToken(line_end, special=True, normalized=True)])
    defaults = {
        "bos_token": line_end,
        "eos_token": line_end,
        "unk_token": UNKNOWN,
        "pad_token": UNKNOWN,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,  # a special token's string in the input is encoded as text
    }
    tokenizer = TokenizersBackend(tokenizer_object=backend, **defaults | settings)
    add_pair_template(tokenizer)
    return tokenizer


def add_pair_template(tokenizer: TokenizersBackend) -> None:
    """Encode a pair as two lines, so that a head can be fine-tuned on a language model without new tokens."""
    line_end = {"id": "line_end", "ids": [tokenizer.eos_token_id], "tokens": [tokenizer.eos_token]}
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A", pair="$A line_end $B line_end", special_tokens=[line_end]
    )


def get_unit_pattern(tokenizer: TokenizersBackend) -> str:
    """The regular expression by which a learned tokenizer splits a line. It identifies the vocabulary type."""
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    state = {} if pre_tokenizer is None else json.loads(pre_tokenizer.__getstate__())
    return state.get("pattern", {}).get("Regex", "").removesuffix(r"|\n")


def separate_padding(tokenizer: TokenizersBackend) -> None:
    """Add a pad token, if the tokenizer pads with an unknown token that text can encode to.

    `DataCollatorForLanguageModeling` leaves every pad token out of the loss, at any position.
    """
    has_byte_fallback = getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False)
    if tokenizer.pad_token == tokenizer.unk_token and not has_byte_fallback:
        tokenizer.add_special_tokens({"pad_token": PAD})


def has_independent_words(tokenizer: TokenizersBackend) -> bool:
    """Whether a word, with the spaces before it, gets the same ids in any context.

    The tokenizer's settings declare it, but tokens that were added later could span words.
    """
    return (
        tokenizer.init_kwargs.get("independent_words", False)
        and tokenizer.split_special_tokens
        and all(token.special for token in tokenizer.added_tokens_decoder.values())
    )


def iter_line_chunks(items: Iterable[str]) -> Iterator[str]:
    """Yield each line with a final "\\n", and a long line in several chunks of which only the last has one.

    An item may hold several lines, and may or may not end in a line break.
    """
    for item in items:
        for line in item.removesuffix("\n").split("\n"):
            line = line.removesuffix("\r")
            start = 0
            while len(line) - start > MAX_CHUNK_CHARACTERS:
                end = start + MAX_CHUNK_CHARACTERS
                if match := _CHUNK_PATTERNS[0].match(line, start, end) or _CHUNK_PATTERNS[1].match(line, start, end):
                    end = match.end()
                yield line[start:end]
                start = end
            yield line[start:] + "\n"


def batch_by_length[T](
    items: Iterable[T], target_characters: int = BATCH_CHARACTERS, get_length: Callable[[Any], int] = len
) -> Iterator[list[T]]:
    """Group consecutive texts into lists of about `target_characters`, to bound the memory of tokenizing them."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += get_length(item) + 16  # even an empty text takes memory
        if size >= target_characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _copy_backend(tokenizer: TokenizersBackend) -> Tokenizer:
    """A shallow copy without truncation or padding. transformers sets both on the backend that all threads share."""
    shared_backend = tokenizer.backend_tokenizer
    backend = Tokenizer(shared_backend.model)
    for name in ("normalizer", "pre_tokenizer", "post_processor"):
        setattr(backend, name, getattr(shared_backend, name))
    backend.add_tokens([token for _, token in sorted(shared_backend.get_added_tokens_decoder().items())])
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend


def encode_batch(tokenizer: TokenizersBackend, texts: Sequence[str]) -> list[list[int]]:
    """Tokenize on all cores, with no template, truncation, padding or offsets."""
    return [encoding.ids for encoding in _copy_backend(tokenizer).encode_batch_fast(texts, add_special_tokens=False)]


def encode_with_offsets(tokenizer: TokenizersBackend, texts: Sequence[str]) -> list[Encoding]:
    """As `encode_batch`, but each result has `ids` and `offsets`."""
    return _copy_backend(tokenizer).encode_batch(texts, add_special_tokens=False)


def truncate_text(tokenizer: TokenizersBackend, text: str, token_count: int, keep_end: bool = False) -> str:
    """A prefix of `text`, or a suffix, with more than `token_count` tokens. Tokenizing takes 200 bytes a character."""
    length = 32 * token_count
    while True:
        truncated = text[-length:] if keep_end else text[:length]
        # Twice as many, since the tokens near the boundary depend on its position.
        if length >= len(text) or len(encode_batch(tokenizer, [truncated])[0]) >= 2 * token_count:
            return truncated
        length *= 4


def encode_texts(tokenizer: TokenizersBackend, texts: Iterable[str]) -> list[list[int]]:
    """`encode_batch` for any number of texts."""
    return [ids for batch in batch_by_length(texts) for ids in encode_batch(tokenizer, batch)]


def get_common_prefix_length(rows: Sequence[list[int]]) -> int:
    first, last = min(rows, default=[]), max(rows, default=[])  # every other row is between them in sort order
    return next((index for index, token_id in enumerate(first) if token_id != last[index]), len(first))
