"""The word and character n-grams of a batch, computed from its token ids, so that any collator or pipeline will do.

A word is a run of letters and digits, a punctuation mark, or one character of a script without spaces. Each n-gram is
identified by an integer key. B: rows, L: tokens in a row, N: characters, W: words.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

MAX_SPELLING_LENGTH = 24
CATEGORY_COUNT = KIND_COUNT = 8  # the low three bits of a spelled character, and of a key
HASH_MULTIPLIER, HASH_MODULUS, WORD_HASH_MODULUS = 4_194_301, 2**40, 2**31 - 1  # no product overflows int64
KEY_LIMIT = HASH_MODULUS * KIND_COUNT
NO_KEY = -1


class Category(IntEnum):
    """Of a character. `TRAILING_BYTE` continues a character that the tokenizer splits into UTF-8 bytes."""

    SPACE = 1
    SYMBOL = 2
    DIGIT = 3
    LOWERCASE = 4
    UPPERCASE = 5
    TRAILING_BYTE = 6


class Kind(IntEnum):
    """Of a key. The values 0 to 4 are the character 1-grams to 5-grams."""

    WORD = 5
    WORD_BIGRAM = 6
    SHAPE = 7  # the categories of a word's first and last character


@dataclass
class Ngrams:
    """A row is one text, or two if it is read as a pair. T: texts."""

    distinct_keys: Tensor  # (K,), several times fewer than the n-grams, so that a table is searched once for each
    key_indices: Tensor  # (M,): of each n-gram in `distinct_keys`. The n-grams are ordered by word.
    word_indices: Tensor  # (M,)
    text_indices: Tensor  # (W,)
    word_counts: Tensor  # (T,)
    token_word_indices: Tensor  # (B, L): the word in which each token ends or, for a space, the next word
    token_roles: Tensor  # (B, L): 0 for a word's first token, 1 for a later one, 2 for a space

    @property
    def keys(self) -> Tensor:
        """(M,)."""
        return select_rows(self.distinct_keys, self.key_indices)

    def get_word_offsets(self) -> Tensor:
        """(T,): the index of each text's first word."""
        return self.word_counts.cumsum(dim=0) - self.word_counts

    def pad_words(self) -> tuple[Tensor, Tensor]:
        """Each word's flat index in a right-padded (T, most words in a text) matrix, and that matrix's mask."""
        device = self.text_indices.device
        positions = torch.arange(self.text_indices.shape[0], device=device) - self.get_word_offsets()[self.text_indices]
        max_word_count = self.word_counts.max().clamp(min=1).item()
        torch._check(max_word_count >= 1)  # for torch.export
        mask = torch.arange(max_word_count, device=device) < self.word_counts[:, None]
        return self.text_indices * mask.shape[1] + positions, mask


class NgramExtractor(nn.Module):
    """Has the spelling of each token, and a table of the n-grams that occur in the training data."""

    spellings: Tensor  # (vocabulary, MAX_SPELLING_LENGTH): `lowercase code point * CATEGORY_COUNT + category`, or 0
    keys: Tensor  # sorted, and ending with KEY_LIMIT, which no n-gram has
    idf: Tensor  # the inverse document frequency of each key; the last is that of an unknown n-gram

    def __init__(self, vocab_size: int, table_size: int) -> None:
        super().__init__()
        self.register_buffer("spellings", torch.zeros(vocab_size, MAX_SPELLING_LENGTH, dtype=torch.int32))
        self.register_buffer("keys", torch.full((table_size,), KEY_LIMIT))
        self.register_buffer("idf", torch.ones(table_size))

    def reset_buffers(self) -> None:
        """An empty table, for the buffers that a checkpoint lacks."""
        init.zeros_(self.spellings)
        init.constant_(self.keys, KEY_LIMIT)
        init.ones_(self.idf)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, delimiter_id: int | None = None) -> Ngrams:
        """With `delimiter_id`, each row is a pair of texts."""
        # A space at both ends separates the rows once they are concatenated.
        spelled = self.spellings[input_ids.clamp(max=self.spellings.shape[0] - 1)] * attention_mask[..., None]
        spelled = F.pad(spelled, (0, 0, 1, 1))
        spelled[:, 0, 0] = spelled[:, -1, 0] = Category.SPACE.value
        flat_indices = spelled.flatten().nonzero().squeeze(1)
        units = select_rows(spelled.flatten(), flat_indices).long()
        is_character = units % CATEGORY_COUNT != Category.TRAILING_BYTE.value
        character_indices, first_units = is_character.cumsum(dim=0) - 1, is_character.nonzero().squeeze(1)
        codes = torch.zeros_like(first_units).scatter_add(0, character_indices, units // CATEGORY_COUNT)  # (N,)
        categories = select_rows(units, first_units) % CATEGORY_COUNT

        is_space, is_alphanumeric = categories == Category.SPACE.value, categories >= Category.DIGIT.value
        is_start = ~is_space & ~(is_alphanumeric & _shift(is_alphanumeric, -1))
        is_end = ~is_space & ~(is_alphanumeric & _shift(is_alphanumeric, 1))
        word_indices = is_end.cumsum(dim=0) - is_end.long()  # a space belongs to the next word
        starts, ends = is_start.nonzero().squeeze(1), is_end.nonzero().squeeze(1)  # (W,)

        text_count = input_ids.shape[0] * (1 if delimiter_id is None else 2)
        token_texts = torch.arange(input_ids.shape[0], device=input_ids.device)[:, None].expand_as(input_ids)
        if delimiter_id is not None:
            token_texts = 2 * token_texts + (((input_ids == delimiter_id) & attention_mask).cumsum(dim=1) > 0)
        first_tokens = flat_indices[first_units[starts]] // MAX_SPELLING_LENGTH
        text_indices = F.pad(token_texts, (1, 1)).flatten()[first_tokens]
        word_counts = input_ids.new_zeros(text_count).scatter_add(0, text_indices, torch.ones_like(text_indices))

        word_hashes = _hash_words(codes * ~is_space, word_indices, starts)
        previous_hashes = _shift(word_hashes, -1) * (_shift(text_indices, -1) == text_indices)
        bigram_hashes = (previous_hashes * HASH_MULTIPLIER + word_hashes) % HASH_MODULUS
        shapes = categories[starts] * CATEGORY_COUNT + categories[ends]
        word_level = F.pad(torch.stack([word_hashes, bigram_hashes, shapes], dim=1), (0, 0, 0, 1))
        word_level = select_rows(word_level, word_indices).where(is_start[:, None], NO_KEY)
        hashes = torch.cat([_hash_character_ngrams(codes, is_space), word_level], dim=1).flatten()  # (N · KIND_COUNT,)
        indices = (hashes != NO_KEY).nonzero().squeeze(1)
        characters = indices // KIND_COUNT
        keys = (select_rows(hashes, indices) - characters) * KIND_COUNT + indices  # `hash * KIND_COUNT + kind`

        last_characters = character_indices[(spelled != 0).sum(dim=2).flatten().cumsum(dim=0) - 1]
        token_words, ends_in_space = (
            part[last_characters].view(spelled.shape[:2]) for part in (word_indices, is_space)
        )
        is_later = (token_words[:, 1:-1] == token_words[:, :-2]) & ~ends_in_space[:, :-2]
        roles = is_later.long().masked_fill(ends_in_space[:, 1:-1], 2)
        distinct_keys, key_indices = keys.unique(return_inverse=True)
        ngram_words = select_rows(word_indices, characters)
        return Ngrams(distinct_keys, key_indices, ngram_words, text_indices, word_counts, token_words[:, 1:-1], roles)

    def get_text_counts(self, indices: Tensor) -> Tensor:
        """The number of training texts that contain each n-gram of the table, and at least 1."""
        return (self.idf[-1] - self.idf[indices]).float().expm1().clamp(min=1)

    def look_up(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each key's index in the table, and whether it is there. An unknown key has the last index."""
        indices = torch.searchsorted(self.keys, keys)
        is_known = self.keys[indices] == keys
        return indices.where(is_known, self.keys.shape[0] - 1), is_known

    def look_up_ngrams(self, ngrams: Ngrams) -> tuple[Tensor, Tensor]:
        """`look_up(ngrams.keys)`."""
        indices, is_known = self.look_up(ngrams.distinct_keys)
        return select_rows(indices, ngrams.key_indices), select_rows(is_known, ngrams.key_indices)


def select_rows(values: Tensor, indices: Tensor) -> Tensor:
    """`values[indices]` for a vector of indices, and several times faster on a CPU."""
    return values.index_select(0, indices)


def resize_spellings(model: Any) -> None:
    """Fit each extractor of `model` to `config.vocab_size`. A new token has no spelling, so it is not read."""
    for module in model.modules():
        if isinstance(module, NgramExtractor):
            module.spellings = F.pad(module.spellings, (0, 0, 0, model.config.vocab_size - len(module.spellings)))


def _shift(values: Tensor, offset: int) -> Tensor:
    """`values[index + offset]`, or zero outside `values`."""
    padding = values.new_zeros(abs(offset))
    return torch.cat([values, padding])[offset:] if offset > 0 else torch.cat([padding, values])[:offset]


def _hash_character_ngrams(codes: Tensor, is_space: Tensor) -> Tensor:
    """(N, 5): the 1-gram to 5-gram around each character. Only the first and the last character may be a space."""
    codes = codes * ~is_space
    columns, hashes, is_valid = [codes.where(~is_space, NO_KEY)], codes, ~is_space
    # The n-gram grows to the right and to the left in turn, which makes its outer character on that side an inner one.
    for offset, inner_offset in ((1, None), (-1, None), (2, 1), (-2, -1)):
        hashes = (hashes * HASH_MULTIPLIER + _shift(codes, offset)) % HASH_MODULUS
        if inner_offset is not None:
            is_valid = is_valid & ~_shift(is_space, inner_offset)
        columns.append(hashes.where(hashes != 0 if offset == 1 else is_valid, NO_KEY))
    return torch.stack(columns, dim=1)


def _hash_words(codes: Tensor, word_indices: Tensor, starts: Tensor) -> Tensor:
    """(W,): the sum of a hash of each character and its position in the word. A space has the code 0."""
    starts = F.pad(starts, (0, 1))  # for the spaces after the last word
    positions = (torch.arange(codes.shape[0], device=codes.device) - select_rows(starts, word_indices)) % 1024
    mixed = (codes * 1024 + positions) * HASH_MULTIPLIER % WORD_HASH_MODULUS
    mixed = mixed * mixed % WORD_HASH_MODULUS * mixed % WORD_HASH_MODULUS * (codes != 0)
    return torch.zeros_like(starts).scatter_add(0, word_indices, mixed)[:-1] % HASH_MODULUS


def sum_rows(
    table: Tensor, indices: Tensor, bag_indices: Tensor, bag_count: int, weights: Tensor | None = None
) -> Tensor:
    """(bag_count, width): the sum of `table[indices]` in each bag. `bag_indices` is sorted."""
    if torch.compiler.is_exporting():  # ONNX would run `embedding_bag` as a loop over the bags
        rows = F.embedding(indices, table) if weights is None else F.embedding(indices, table) * weights[:, None]
        return rows.new_zeros(bag_count, rows.shape[1]).scatter_add(0, bag_indices[:, None].expand_as(rows), rows)
    sizes = bag_indices.new_zeros(bag_count).scatter_add(0, bag_indices, torch.ones_like(bag_indices))
    offsets = sizes.cumsum(dim=0) - sizes
    weights = None if weights is None else weights.to(table.dtype)
    return F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)
