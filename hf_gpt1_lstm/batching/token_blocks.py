"""A corpus as one memory-mapped stream of token ids, and language-model batches of its blocks."""

import math
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from transformers import TokenizersBackend

from hf_gpt1_lstm.batching.collators import Batch
from hf_gpt1_lstm.batching.samplers import BatchSampler, get_epoch_permutation
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.models.losses import Candidates
from hf_gpt1_lstm.tokenization.encoding import batch_by_length, encode_batch, has_independent_words, iter_line_chunks
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.files import write_atomically

COUNT_CHUNK_TOKENS = 1 << 20
MAX_WORD_CACHE_BYTES = 1 << 26

# A newline, or a word with all the spaces before it.
_WORD = re.compile(r"\n|.[^ \n]*(?:(?<=\s) [^ \n]*)*")


def tokenize_corpus(
    lines: Iterable[str], tokenizer: TokenizersBackend, path: Path, id_count: int | None = None
) -> np.memmap:
    """Write `eos, line 1, eos, line 2, eos, ...` to `path`, and memory-map that file.

    The first `eos` is only context, so a model predicts `len(stream) - 1` tokens. The dtype holds `id_count` ids, by
    default all of the tokenizer's.
    """
    if tokenizer.eos_token_id is None:
        raise InputError(
            f"The tokenizer of '{tokenizer.name_or_path}' has no end-of-text token to separate lines. "
            "Use a causal language model's tokenizer, or set its eos_token."
        )
    dtype = np.min_scalar_type(max(tokenizer.get_vocab().values()) if id_count is None else id_count - 1)
    encode = _encode_by_word if has_independent_words(tokenizer) else _encode_by_line
    path.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted run leaves no truncated stream, and memory maps of an earlier stream stay valid.
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(np.array([tokenizer.eos_token_id], dtype).tobytes())
        file.writelines(encode(batch_by_length(iter_line_chunks(lines)), tokenizer, dtype))
    return np.memmap(path, dtype, mode="r")


def _encode_by_line(batches: Iterable[list[str]], tokenizer: TokenizersBackend, dtype: np.dtype) -> Iterator[bytes]:
    eos_token_id = tokenizer.eos_token_id
    for chunks in batches:
        rows = encode_batch(tokenizer, [chunk.removesuffix("\n") for chunk in chunks])
        for chunk, ids in zip(chunks, rows, strict=True):
            if chunk.endswith("\n"):
                ids.append(eos_token_id)
        yield np.fromiter(chain.from_iterable(rows), dtype).tobytes()


def _encode_by_word(batches: Iterable[list[str]], tokenizer: TokenizersBackend, dtype: np.dtype) -> Iterator[bytes]:
    """Equals `_encode_by_line`, but is several times faster, since it tokenizes each distinct word once."""
    cache: dict[str, bytes] = {}
    cache_bytes = 0
    for chunks in batches:
        if cache_bytes > MAX_WORD_CACHE_BYTES:
            cache, cache_bytes = {}, 0
        words = _WORD.findall("".join(chunks))
        new_words = list(set(words).difference(cache))
        for word, ids in zip(new_words, encode_batch(tokenizer, new_words), strict=True):
            cache[word] = np.array(ids, dtype).tobytes()
            cache_bytes += sys.getsizeof(word) + sys.getsizeof(cache[word])
        yield b"".join(map(cache.__getitem__, words))


def count_tokens(stream: np.ndarray, vocab_size: int) -> np.ndarray:
    """The number of occurrences of each id in `stream`."""
    counts = np.zeros(vocab_size, np.int64)
    # In chunks, because `bincount` copies its input to int64.
    for start in range(0, len(stream), COUNT_CHUNK_TOKENS):
        counts += np.bincount(stream[start : start + COUNT_CHUNK_TOKENS], minlength=vocab_size)
    return counts


class TokenBlockSampler(BatchSampler[np.ndarray]):
    """Blocks of a circular stream, from a new random offset each epoch, so that the block boundaries move.

    With `is_stateful`, for a recurrent model, each row of the batch reads consecutive blocks and carries its state
    from one to the next. Otherwise the blocks come in random order.
    """

    def __init__(
        self,
        stream: np.ndarray,
        token_counts: np.ndarray,  # of each id in `stream`
        block_length: int,
        max_tokens: int,  # of a micro-batch
        is_stateful: bool,
        settings: TrainingConfig,
    ) -> None:
        self.stream, self.token_counts, self.is_stateful, self.settings = stream, token_counts, is_stateful, settings
        self.stream_length = len(stream) - 1  # the last token equals the first
        self.block_length = min(block_length, self.stream_length)
        self.batch_size = min(settings.batch_size, math.ceil(self.stream_length / self.block_length))
        self.steps_per_epoch = math.ceil(self.stream_length / (self.batch_size * self.block_length))
        self.max_rows = max(1, max_tokens // self.block_length)

    def sample_rows(self, epoch: int, batch_index: int) -> list[np.ndarray]:
        """Each row has `block_length + 1` ids, since the targets are shifted by one."""
        seed = self.settings.seed
        blocks = np.arange(self.batch_size) * self.steps_per_epoch + batch_index
        if not self.is_stateful:
            blocks = get_epoch_permutation(self.batch_size * self.steps_per_epoch, seed, epoch)[blocks]
        offset = np.random.default_rng([seed, epoch]).integers(self.stream_length)
        positions = offset + blocks[:, None] * self.block_length + np.arange(self.block_length + 1)
        return list(np.asarray(self.stream[positions % self.stream_length], np.int64))

    def get_shared_inputs(self, rows: list[np.ndarray], step: int) -> Batch:
        settings = self.settings
        inputs: Batch = {"num_items_in_batch": self.batch_size * self.block_length, "use_cache": self.is_stateful}
        if settings.dropout_ramp_epochs:
            # A model cannot overfit in its first steps, where dropout only slows convergence.
            inputs["dropout_scale"] = min(step / self.steps_per_epoch / settings.dropout_ramp_epochs, 1.0)
        if settings.sampled_softmax:
            epoch, batch_index = divmod(step, self.steps_per_epoch)
            rng, targets = np.random.default_rng([settings.seed, epoch, batch_index + 1]), np.stack(rows)[:, 1:]
            inputs["candidates"] = sample_candidates(self.token_counts, targets, settings.sampled_softmax, rng)
        return inputs

    def collate(self, rows: list[np.ndarray]) -> Batch:
        ids = torch.from_numpy(np.stack(rows))
        return {"input_ids": ids[:, :-1], "shift_labels": ids[:, 1:]}


def sample_candidates(
    token_counts: np.ndarray, targets: np.ndarray, sample_size: int, rng: np.random.Generator
) -> Candidates | None:
    """The targets, and other tokens sampled by frequency without replacement (priority sampling).

    Dividing each candidate's term by its inclusion probability gives an unbiased estimate of the softmax denominator.
    Returns None if the sample would exceed half of the vocabulary.
    """
    weights = token_counts + 1.0
    weights[targets] = np.inf
    sample_size = max(sample_size, 2 * int(np.isinf(weights).sum()))
    if 2 * sample_size > len(token_counts):
        return None
    priorities = weights / (1 - rng.random(len(weights)))
    order = np.argpartition(-priorities, sample_size)
    ids = np.sort(order[:sample_size])
    inclusion_probabilities = np.minimum(weights[ids] / priorities[order[sample_size]], 1.0)
    return Candidates(torch.from_numpy(ids), torch.from_numpy(np.log(inclusion_probabilities)).float())
