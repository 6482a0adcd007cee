"""Building the tables of an `NgramExtractor`: the spelling of each token, and the n-grams of the training data."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, count, takewhile
from typing import Any

import numpy as np
import regex
import torch
from tokenizers import models
from torch import Tensor, nn
from transformers import TokenizersBackend

from hf_gpt1_lstm.batching.collators import collate_input_ids
from hf_gpt1_lstm.batching.micro_batches import split_micro_batches
from hf_gpt1_lstm.models.ngrams import CATEGORY_COUNT, KEY_LIMIT, MAX_SPELLING_LENGTH, Category, NgramExtractor
from hf_gpt1_lstm.tokenization.corpus_statistics import is_unsegmented
from hf_gpt1_lstm.tokenization.encoding import LETTER
from hf_gpt1_lstm.tokenization.vocabularies import BYTE_TOKENS, is_character_vocabulary

MAX_TABLE_WEIGHTS = 2**23  # n-grams × width: 32 MB, for which a dense optimizer step is still cheap
MAX_SAMPLE_TOKENS = 1_500_000  # of a large file, which bounds the memory of counting
MIN_CLASS_ROWS = 10
BATCH_TOKENS = 2**15
BYTE_VALUES = {token: byte for byte, token in enumerate(BYTE_TOKENS)}


def build_spellings(tokenizer: TokenizersBackend, vocab_size: int, splits_characters: bool = False) -> Tensor:
    """`NgramExtractor.spellings`. A special token reads as a space.

    With `splits_characters`, each letter and digit is a word, whether or not the text has spaces between them.
    """
    spellings = np.zeros((vocab_size, MAX_SPELLING_LENGTH), dtype=np.int32)
    model = tokenizer.backend_tokenizer.model
    suffix, added_ids = getattr(model, "end_of_word_suffix", None), set(tokenizer.added_tokens_decoder)
    for token, token_id in tokenizer.get_vocab().items():
        if token_id in added_ids:
            token = "\ufffd" if token_id == tokenizer.unk_token_id else " "
        elif splits_characters:
            token = f" {token}" if regex.match(LETTER, token) else token.strip()
        if isinstance(model, models.WordLevel):
            token = f" {token.strip()}"
        elif suffix and token.endswith(suffix):
            token = f"{token.removesuffix(suffix)} "
        units = [_encode_byte(BYTE_VALUES[token])] if token in BYTE_VALUES else list(map(_encode_character, token))
        del units[MAX_SPELLING_LENGTH - 1 : -1]
        spellings[token_id, : len(units)] = units
    return torch.from_numpy(spellings)


@cache
def _encode_character(character: str) -> int:
    category = Category.SPACE if character.isspace() else Category.SYMBOL
    if regex.match(LETTER, character):
        category = Category.UPPERCASE if character.isupper() else Category.LOWERCASE
        category = Category.DIGIT if character.isdigit() else category
    return ord(character.lower()[0]) * CATEGORY_COUNT + category


def _encode_byte(byte: int) -> int:
    """A character's code is the sum of its bytes' codes. Cubes keep the sums of different characters apart."""
    if byte < 0x80:
        return _encode_character(chr(byte))
    is_letter = 0xC3 <= byte <= 0xE1 or 0xEA <= byte <= 0xED  # the first bytes of the alphabets, and of Hangul
    category = Category.TRAILING_BYTE if byte < 0xC0 else Category.LOWERCASE if is_letter else Category.SYMBOL
    return byte**3 * CATEGORY_COUNT + category


def sample_row_indices(
    rows: Sequence[Sequence[int]], max_tokens: int = MAX_SAMPLE_TOKENS, classes: Sequence[int] = ()
) -> list[int]:
    """Random rows with up to `max_tokens` tokens in all, sorted by length. Each of `classes` gets some rows first."""
    indices = random.Random(0).sample(range(len(rows)), len(rows))
    if len(classes):
        counters = defaultdict[int, Iterator[int]](count)
        indices.sort(key=lambda index: min(next(counters[classes[index]]), MIN_CLASS_ROWS))
    totals = takewhile(lambda total: total < max_tokens, accumulate((len(rows[i]) for i in indices), initial=0))
    return sorted(indices[: len(list(totals))], key=lambda index: len(rows[index]))


def iter_batches(rows: Sequence[Sequence[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    """`input_ids` and a boolean mask, for consecutive rows."""
    for batch in split_micro_batches(rows, max_padded_tokens=BATCH_TOKENS, get_shape=lambda row: (len(row),)):
        input_ids, attention_mask = collate_input_ids(batch).values()
        yield input_ids, attention_mask.bool()


def build_extractor(
    spellings: Tensor, rows: Sequence[Sequence[int]], max_size: int, delimiter_id: int | None = None
) -> NgramExtractor:
    """An extractor whose table has the n-grams that occur in the most texts of `rows`."""
    extractor = NgramExtractor(len(spellings), 1)
    extractor.spellings, keys_by_text, text_count = spellings, [], 0
    for input_ids, attention_mask in iter_batches(rows):
        ngrams = extractor(input_ids, attention_mask, delimiter_id)
        cells = np.unique((ngrams.text_indices[ngrams.word_indices] * KEY_LIMIT + ngrams.keys).numpy())
        keys_by_text.append(cells % KEY_LIMIT)
        text_count += len(ngrams.word_counts)
    keys, counts = np.unique(np.concatenate([np.zeros(0, np.int64), *keys_by_text]), return_counts=True)
    selected = np.sort(np.argsort(-counts, kind="stable")[: max_size - 1])
    extractor.keys = torch.from_numpy(np.append(keys[selected], KEY_LIMIT))
    extractor.idf = torch.from_numpy(1 + np.log((1 + text_count) / (1 + np.append(counts[selected], 0)))).float()
    return extractor


@torch.no_grad()
def extend_ngram_embeddings(model: Any, tokenizer: TokenizersBackend, rows: Sequence[Sequence[int]]) -> None:
    """Give a bidirectional model an embedding for each frequent n-gram of `rows`. Those that it has are kept."""
    config, encoder = model.config, model.base_model.encoder
    old_extractor, old_weight = encoder.extractor, encoder.embedding.weight
    sample = [rows[index] for index in sample_row_indices(rows)]
    # A tagger of Chinese gets `1 9 6 3` from a file with a character a line, and `1963` from a pipeline.
    is_character_tagger = config.task_format == "tagging" and is_character_vocabulary(tokenizer)
    excerpt = "".join(tokenizer.backend_tokenizer.decode_batch(sample[-100:]))
    spellings = build_spellings(tokenizer, config.vocab_size, is_character_tagger and is_unsegmented(excerpt))
    max_size = MAX_TABLE_WEIGHTS // config.embedding_size
    extractor = build_extractor(
        spellings, sample, max_size, config.delimiter_token_id if config.matches_pairs else None
    )
    if len(old_extractor.keys) > 1:
        is_new = ~old_extractor.look_up(extractor.keys)[1] & (extractor.keys != KEY_LIMIT)
        extractor.keys, order = torch.cat([old_extractor.keys, extractor.keys[is_new]]).sort()
        extractor.idf = torch.cat([old_extractor.idf, extractor.idf[is_new]])[order]
    config.ngram_count = len(extractor.keys)
    encoder.extractor, encoder.embedding = extractor, nn.Embedding(config.ngram_count, config.embedding_size)
    model._init_weights(encoder.embedding)
    if len(old_extractor.keys) > 1:  # small, so that the new n-grams do not disturb the trained words
        encoder.embedding.weight.mul_(0.01)[torch.searchsorted(extractor.keys, old_extractor.keys)] = old_weight
