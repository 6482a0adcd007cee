"""The order of the training data. Checkpoints store only the step, so changing an order breaks resuming."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from hf_gpt1_lstm.batching import collators, micro_batches
from hf_gpt1_lstm.batching.collators import Batch, EncodedExamples, TokenIds
from hf_gpt1_lstm.batching.micro_batches import FULL_BATCH, GlobalBatch, Shard
from hf_gpt1_lstm.data.readers.images import ImageSource
from hf_gpt1_lstm.models.modeling_utils import IGNORE_INDEX
from hf_gpt1_lstm.training_config import TrainingConfig

# Attention holds a vector for each pair of a source and a target position. This many take the memory of one token.
POSITION_PAIRS_PER_TOKEN = 64
BUCKET_POOL_BATCHES = 8
CAPTION_POOL_BATCHES = 4  # batches whose captions are sorted by length together, which removes most of the padding


class BatchSampler[Row = Any](ABC):
    """Maps a step to its batch, with no other state, so that a resumed run sees the same data."""

    steps_per_epoch: int
    max_rows: int | None = None  # of a micro-batch
    is_stateful = False  # whether each row continues the same row of the previous step

    def get_batch(self, step: int, shard: Shard = FULL_BATCH) -> GlobalBatch:
        """The losses of all micro-batches of all shards sum to the step's loss."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        rows = self.sample_rows(epoch, batch_index)
        shared_inputs, local_rows = self.get_shared_inputs(rows, step), rows[shard.rows]
        groups = self.split_rows(local_rows) if local_rows else []
        batches = [self.collate(group) | shared_inputs for group in groups]
        return GlobalBatch(batches, reuses_hidden_state=self.is_stateful and batch_index > 0)

    @abstractmethod
    def sample_rows(self, epoch: int, batch_index: int) -> list[Row]:
        """The rows of the global batch, in the order in which they are distributed to the processes."""

    @abstractmethod
    def get_shared_inputs(self, rows: list[Row], step: int) -> Batch:
        """Arguments for every micro-batch, including `num_items_in_batch`, the divisor of the loss."""

    def split_rows(self, rows: list[Row]) -> Iterable[list[Row]]:
        """Group one process's rows into micro-batches."""
        return micro_batches.split_micro_batches(rows, self.max_rows)

    @abstractmethod
    def collate(self, rows: list[Row]) -> Batch: ...


@lru_cache(maxsize=1)
def get_epoch_permutation(row_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(row_count)


class RandomBatchSampler(BatchSampler[int]):
    """A new random order each epoch. The causal models compute no padding, so examples are not grouped by length."""

    token_scale = 1  # of the default micro-batch size

    def __init__(self, examples: EncodedExamples, settings: TrainingConfig) -> None:
        self.examples, self.batch_size, self.seed = examples, settings.batch_size, settings.seed
        self.max_tokens = micro_batches.get_micro_batch_tokens(settings, self.token_scale)
        self.steps_per_epoch = math.ceil(len(examples) / self.batch_size)

    def sample_rows(self, epoch: int, batch_index: int) -> list[int]:
        permutation = get_epoch_permutation(len(self.examples), self.seed, epoch)
        rows = permutation[batch_index * self.batch_size :][: self.batch_size].tolist()
        return sorted(rows, key=lambda row: -collators.count_distinct_tokens(self.examples.rows[row]))

    def get_shared_inputs(self, rows: list[int], step: int) -> Batch:
        return {"num_items_in_batch": max(self.examples.count_labels(rows), 1)}

    def split_rows(self, rows: list[int]) -> Iterable[list[int]]:
        return micro_batches.split_examples(self.examples, rows, self.max_tokens)

    def collate(self, rows: list[int]) -> Batch:
        return self.examples.collate(rows)


class BucketBatchSampler(RandomBatchSampler):
    """Sorts each pool of `BUCKET_POOL_BATCHES` random batches by length, for a small model that computes padding."""

    token_scale = 8

    def sample_rows(self, epoch: int, batch_index: int) -> list[int]:
        pool_index, index_in_pool = divmod(batch_index, BUCKET_POOL_BATCHES)
        pool_size = BUCKET_POOL_BATCHES * self.batch_size
        pool = get_epoch_permutation(len(self.examples), self.seed, epoch)[pool_index * pool_size :][:pool_size]
        rows = sorted(pool.tolist(), key=lambda row: -len(self.examples.rows[row][0]))
        batches = np.array_split(rows, math.ceil(len(rows) / self.batch_size))
        order = np.random.default_rng([self.seed, epoch, pool_index]).permutation(len(batches))
        return batches[order[index_in_pool]].tolist()


class LengthGroupedBatchSampler(BatchSampler[int]):
    """Each epoch sorts the source-target pairs by jittered length, cuts them into batches and shuffles those."""

    def __init__(
        self, sources: Sequence[TokenIds], targets: Sequence[TokenIds], batch_size: int, max_tokens: int, seed: int
    ) -> None:
        self.sources, self.targets, self.max_tokens, self.seed = sources, targets, max_tokens, seed
        self.steps_per_epoch = math.ceil(len(sources) / batch_size)
        self.lengths = np.array([list(map(len, sources)), list(map(len, targets))])  # (2, pairs)
        self._get_epoch_batches = lru_cache(maxsize=1)(self._build_epoch_batches)

    def _build_epoch_batches(self, epoch: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self.seed, epoch])
        # Buckets of target lengths, each about 15% wide, in which source lengths alternately ascend and descend.
        log_lengths = np.log(self.lengths) + rng.uniform(0, 0.05, self.lengths.shape)
        buckets = np.floor(log_lengths[1] / 0.15 + rng.random())
        batches = np.array_split(np.lexsort((log_lengths[0] * (-1) ** buckets, buckets)), self.steps_per_epoch)
        return [batches[index] for index in rng.permutation(len(batches))]

    def sample_rows(self, epoch: int, batch_index: int) -> list[int]:
        return self._get_epoch_batches(epoch)[batch_index].tolist()

    def get_shared_inputs(self, rows: list[int], step: int) -> Batch:
        return {"num_items_in_batch": int(self.lengths[1, rows].sum())}

    def split_rows(self, rows: list[int]) -> Iterable[list[int]]:
        source_length, target_length = self.lengths[:, rows].max(axis=1)
        row_tokens = source_length + target_length + source_length * target_length / POSITION_PAIRS_PER_TOKEN
        micro_batch_count = min(math.ceil(len(rows) * row_tokens / self.max_tokens), len(rows))
        groups = np.array_split(sorted(rows, key=lambda row: len(self.sources[row])), micro_batch_count)
        return [group.tolist() for group in groups]

    def collate(self, rows: list[int]) -> Batch:
        labels = collators.pad_sequences([self.targets[row] for row in rows], IGNORE_INDEX)
        return collators.collate_input_ids([self.sources[row] for row in rows]) | {"labels": labels}


class CaptionBatchSampler(BatchSampler[int]):
    """A new random order each epoch, sorted by caption length within each pool of `CAPTION_POOL_BATCHES` batches."""

    def __init__(
        self,
        images: list[ImageSource],  # one for each caption
        captions: list[list[int]],
        collate_images: Callable[[Sequence[ImageSource]], Batch],
        max_rows: int,  # of a micro-batch
        settings: TrainingConfig,
    ) -> None:
        self.images, self.captions, self.collate_images, self.max_rows = images, captions, collate_images, max_rows
        self.batch_size, self.seed = settings.batch_size, settings.seed
        self.steps_per_epoch = math.ceil(len(captions) / self.batch_size)
        self.mean_batch_tokens = sum(map(len, captions)) / self.steps_per_epoch

    def sample_rows(self, epoch: int, batch_index: int) -> list[int]:
        pool_index, index_in_pool = divmod(batch_index, CAPTION_POOL_BATCHES)
        pool_size = CAPTION_POOL_BATCHES * self.batch_size
        pool = get_epoch_permutation(len(self.captions), self.seed, epoch)[pool_index * pool_size :][:pool_size]
        rows = sorted(pool.tolist(), key=lambda row: len(self.captions[row]))
        return rows[index_in_pool * self.batch_size :][: self.batch_size]

    def get_shared_inputs(self, rows: list[int], step: int) -> Batch:
        # Dividing by the batch's token count would give the tokens of short captions more weight.
        return {"num_items_in_batch": self.mean_batch_tokens}

    def collate(self, rows: list[int]) -> Batch:
        labels = collators.pad_sequences([self.captions[row] for row in rows], IGNORE_INDEX)
        return self.collate_images([self.images[row] for row in rows]) | {"labels": labels}
