"""Properties of dividing a batch among processes and into micro-batches, on seeded random data."""

import random
from collections import Counter
from itertools import chain, pairwise

import numpy as np
import pytest
import tiny
import torch

from hf_gpt1_lstm.batching.collators import EncodedExamples
from hf_gpt1_lstm.batching.micro_batches import Shard, split_micro_batches
from hf_gpt1_lstm.batching.samplers import CaptionBatchSampler, LengthGroupedBatchSampler, RandomBatchSampler
from hf_gpt1_lstm.batching.token_blocks import TokenBlockSampler
from hf_gpt1_lstm.models.modeling_utils import IGNORE_INDEX
from hf_gpt1_lstm.training_config import TrainingConfig


def build_random_sampler(sampler_type, rng):
    settings = TrainingConfig(batch_size=rng.randint(1, 9), tokens_per_pass=rng.randint(1, 60), sampled_softmax=4)
    rows = [[index + 1, *tiny.words(rng)] for index in range(rng.randint(1, 25))]
    if sampler_type == "examples":
        labels = [[row[0], *(rng.choice([IGNORE_INDEX, 1]) for _ in row[1:])] for row in rows]
        return RandomBatchSampler(EncodedExamples([[row] for row in rows], labels, has_options=False), settings)
    if sampler_type == "pairs":
        return LengthGroupedBatchSampler(rows[::-1], rows, settings.batch_size, settings.tokens_per_pass, seed=0)
    if sampler_type == "captions":
        return CaptionBatchSampler(rows, rows, lambda _: {}, rng.randint(1, 4), settings)
    count = rng.randint(1, 400)
    stream, length = np.arange(count + 1) % count, rng.randint(1, 6)
    return TokenBlockSampler(
        stream, np.ones(count), length, settings.tokens_per_pass, sampler_type == "recurrent blocks", settings
    )


def list_targets(global_batch):
    label_tensors = (batch.get("labels", batch.get("shift_labels")) for batch in global_batch.micro_batches)
    return [tuple(row[row != IGNORE_INDEX].tolist()) for labels in label_tensors for row in labels]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("sampler_type", ["examples", "pairs", "captions", "blocks", "recurrent blocks"])
def test_shards_partition_rows_and_share_num_items_in_batch(sampler_type, seed):
    rng = random.Random(seed)
    sampler, count = build_random_sampler(sampler_type, rng), rng.randint(2, 5)
    for step in rng.sample(range(2 * sampler.steps_per_epoch + 1), 3):
        global_batch, shards = (
            sampler.get_batch(step),
            [sampler.get_batch(step, Shard(index, count)) for index in range(count)],
        )
        assert Counter(row for shard in shards for row in list_targets(shard)) == Counter(list_targets(global_batch))
        assert max(sizes := [len(list_targets(shard)) for shard in shards]) - min(sizes) <= 1
        first_batch = global_batch.micro_batches[0]
        if sampler_type != "captions":  # which divide by the mean over all batches
            assert first_batch["num_items_in_batch"] == sum(map(len, list_targets(global_batch)))
        for batch in (batch for shard in shards for batch in shard.micro_batches):
            assert len(batch.get("labels", batch.get("shift_labels"))) > 0
            assert batch["num_items_in_batch"] == first_batch["num_items_in_batch"]
            if first_batch.get("candidates") is not None:
                assert torch.equal(batch["candidates"].ids, first_batch["candidates"].ids)


@pytest.mark.parametrize("seed", range(12))
def test_stateful_shard_rows_continue_previous_step(seed):
    rng = random.Random(seed)
    sampler, count = build_random_sampler("recurrent blocks", rng), rng.randint(2, 4)
    shard = Shard(rng.randrange(count), count)
    for step in range(1, sampler.steps_per_epoch):
        previous, current = sampler.get_batch(step - 1, shard), sampler.get_batch(step, shard)
        assert current.reuses_hidden_state
        assert [int(row[0]) for batch in current.micro_batches for row in batch["input_ids"]] == [
            row[-1] for row in list_targets(previous)
        ]


@pytest.mark.parametrize("seed", range(30))
def test_split_micro_batches_keeps_order_and_fills_each_up_to_a_limit(seed):
    rng = random.Random(seed)
    shapes = [(rng.randint(1, 3), rng.randint(1, 20)) for _ in range(rng.randint(0, 40))]
    max_rows, max_padded_tokens, target_tokens = rng.randint(1, 8), rng.randint(1, 300), rng.randint(1, 80)

    def is_within_limits(rows):
        is_below_target = sum(length for _, length in rows[:-1]) < target_tokens
        return is_below_target and len(rows) <= max_rows and len(rows) * np.max(rows, 0).prod() <= max_padded_tokens

    limits = {"max_padded_tokens": max_padded_tokens, "target_tokens": target_tokens}
    groups = list(split_micro_batches(shapes, max_rows, **limits, get_shape=tuple, count_tokens=lambda row, _: row[1]))
    assert list(chain(*groups)) == shapes
    assert all(len(group) == 1 or is_within_limits(group) for group in groups)
    assert not any(is_within_limits([*group, next_group[0]]) for group, next_group in pairwise(groups))


def test_split_micro_batches_is_lazy_and_resets_previous_row():
    def count_tokens(row, previous_row):
        return 3 if previous_row is None else 1

    groups = split_micro_batches(iter(range(10**12)), target_tokens=5, count_tokens=count_tokens)
    assert [next(groups), next(groups)] == [[0, 1, 2], [3, 4, 5]]
