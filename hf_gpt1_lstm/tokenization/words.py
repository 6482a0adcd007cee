"""Words in a tokenized text: which tokens form each one, and which tokens mark that a word has ended."""

from collections.abc import Sequence

import regex
from tokenizers import decoders
from tokenizers.models import WordLevel
from transformers import TokenizersBackend

from hf_gpt1_lstm.tokenization.encoding import UNSPACED

# Characters that delimit a word: whitespace, and the unspaced scripts with their punctuation and full-width forms.
WORD_DELIMITER = regex.compile(rf"[\s\x1c-\x1f{UNSPACED}\u3001-\u30ff\uff00-\uffef]")
_WHITESPACE = regex.compile(r"\s")
# Whitespace at the start of a vocabulary entry: as itself, as SentencePiece's marker, or as a fallback byte.
_LEADING_SPACE = regex.compile(r"[\s▁]|<0x(09|0A|0D|20)>")
_BYTE_LEVEL_LEADING_SPACE = regex.compile(r"[\sĉĊčĠ]")


def get_separator(before: str, after: str, is_tokenized: bool = False) -> str:
    """A space, unless there is one already or the script has none. Tokenized text has spaces in every script."""
    delimiter = _WHITESPACE if is_tokenized else WORD_DELIMITER
    return " " if before and after and not delimiter.search(before[-1] + after[0]) else ""


def group_tokens(text: str, bounds: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Each word's token indices. A word is delimited by whitespace or, in unspaced scripts, is one token.

    `bounds` has each token's offsets. A whitespace token belongs to the following word, or else to the last word.
    """
    groups: list[list[int]] = []
    word_end = None  # of the last group; None while it contains only whitespace
    for index, (start, end) in enumerate(bounds):
        token = text[start:end]
        is_blank, text_start = not token.strip(), end - len(token.lstrip())
        if not groups or (word_end is not None and (is_blank or _is_word_boundary(text, word_end, text_start))):
            groups.append([])
            word_end = None
        groups[-1].append(index)
        if not is_blank:
            word_end = start + len(token.rstrip())
    if len(groups) > 1 and word_end is None:
        groups[-2:] = [groups[-2] + groups[-1]]
    return groups


def _is_word_boundary(text: str, word_end: int, text_start: int) -> bool:
    # Tokens that overlap are bytes of one character.
    return text_start >= word_end and WORD_DELIMITER.search(text[word_end - 1 : text_start + 1]) is not None


def find_boundary_token_ids(tokenizer: TokenizersBackend) -> frozenset[int]:
    """The tokens that show that the preceding word is complete: those that begin with whitespace, and the end token.

    Empty for a vocabulary of whole words or with an end-of-word suffix, where a word's own tokens show it.
    """
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.model, WordLevel) or getattr(backend.model, "end_of_word_suffix", None):
        return frozenset()
    if prefix := getattr(backend.model, "continuing_subword_prefix", None):  # WordPiece marks the other tokens
        pattern = regex.compile(f"(?!{regex.escape(prefix)})")
    elif isinstance(backend.decoder, decoders.ByteLevel) or "ByteLevel" in repr(backend.pre_tokenizer):
        pattern = _BYTE_LEVEL_LEADING_SPACE
    else:
        pattern = _LEADING_SPACE
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    end_ids = (special_ids - {tokenizer.unk_token_id}) | ({tokenizer.eos_token_id} - {None})
    return frozenset(end_ids | {token_id for token, token_id in backend.get_vocab().items() if pattern.match(token)})
