"""Preparing a byte-pair tokenizer and the config fields of a model that copies source tokens."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, decoders, normalizers
from transformers import TokenizersBackend

from hf_gpt1_lstm.models.source_spans import (
    SPECIAL_TEXT,
    TOKEN_SEPARATOR,
    UNSPACED_LETTERS,
    UNSPACED_PUNCTUATION,
    is_unseen_name,
    list_words,
)
from hf_gpt1_lstm.tokenization.vocabularies import DEFAULT_MIN_COUNT, MAX_DEFAULT_SIZE

MAX_NAME_FRACTION = 0.5  # of the sources' letters; with more, the task is to rewrite names, as in transliteration

_UNSPACED = UNSPACED_LETTERS + UNSPACED_PUNCTUATION
_SPACED_WORD = rf"""[^\s{_UNSPACED}.,;:!?…“”‘’"'—·)]"""


def has_byte_fallback(tokenizer: TokenizersBackend) -> bool:
    return getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False)


def add_script_boundary_spaces(tokenizer: TokenizersBackend) -> None:
    """Give a name or a number the same ids after Chinese text as after a space, in place. Decoding is lossless."""
    backend, boundary = tokenizer.backend_tokenizer, f"(?<=[{_UNSPACED}])"
    add_space = normalizers.Replace(Regex(f"{boundary}(?= ?{_SPACED_WORD})"), " ")
    remove_space = decoders.Replace(Regex(f"{boundary} (?= ?{_SPACED_WORD})"), "")
    backend.normalizer = normalizers.Sequence([backend.normalizer, add_space])
    backend.decoder = decoders.Sequence([backend.decoder, remove_space])


def serialize_token_texts(tokenizer: TokenizersBackend) -> str:
    """The value of `config.token_texts`."""
    vocab, special_ids = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    texts = sorted(vocab, key=vocab.__getitem__)
    return TOKEN_SEPARATOR.join(SPECIAL_TEXT if vocab[t] in special_ids or TOKEN_SEPARATOR in t else t for t in texts)


def serialize_known_words(sources: Iterable[str], saved_words: str, min_count: int | None) -> str:
    """The value of `config.known_words`. As in a vocabulary, a word must occur in `min_count` different texts."""
    texts = dict.fromkeys(unicodedata.normalize("NFC", text) for text in sources)
    rows = list(map(list_words, texts))
    counts = Counter(word for words in rows for word in dict.fromkeys(map(str.lower, words)))
    known = {word for word, count in counts.most_common(MAX_DEFAULT_SIZE) if count >= (min_count or DEFAULT_MIN_COUNT)}
    known.update(saved_words.split())
    word_counts = Counter(word for words in rows for word in words)
    name_length = sum(count * len(word) for word, count in word_counts.items() if is_unseen_name(word, known))
    if name_length > MAX_NAME_FRACTION * sum(sum(map(str.isalpha, text)) for text in texts):
        return ""
    return " ".join(sorted(known | {"-"}))  # not empty, even if the source's script has no spaced words
