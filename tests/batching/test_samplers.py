"""Properties of the samplers, on seeded random data."""

import random
from collections import Counter

import numpy as np
import pytest
import tiny
import torch

from hf_gpt1_lstm.batching.collators import EncodedExamples
from hf_gpt1_lstm.batching.samplers import LengthGroupedBatchSampler, RandomBatchSampler
from hf_gpt1_lstm.batching.token_blocks import TokenBlockSampler, sample_candidates
from hf_gpt1_lstm.models.losses import compute_linear_cross_entropy
from hf_gpt1_lstm.training_config import TrainingConfig


@pytest.mark.parametrize("seed", range(15))
def test_random_sampler_yields_each_example_once_per_epoch(seed):
    rng = random.Random(seed)
    questions = tiny.questions(seed, count=rng.randint(1, 30))
    examples = EncodedExamples(questions, range(len(questions)), has_options=True)
    sampler = RandomBatchSampler(
        examples, TrainingConfig(batch_size=rng.randint(1, 9), tokens_per_pass=rng.randint(1, 80), seed=seed)
    )
    seen = []
    for step in range(sampler.steps_per_epoch, 2 * sampler.steps_per_epoch):
        micro_batches = sampler.get_batch(step).micro_batches
        assert {batch["num_items_in_batch"] for batch in micro_batches} == {
            sum(len(batch["labels"]) for batch in micro_batches)
        }
        for batch in micro_batches:
            for ids, mask, index in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
                rows = [
                    row[row_mask.bool()].tolist() for row, row_mask in zip(ids, mask, strict=True) if row_mask.any()
                ]
                assert rows == questions[index]
                seen.append(int(index))
    assert sorted(seen) == list(range(len(questions)))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("is_stateful", [False, True])
def test_token_blocks_cover_stream_with_targets_shifted_by_one(seed, is_stateful):
    rng = random.Random(seed)
    count = rng.randint(1, 300)
    stream = np.arange(count + 1) % count
    settings = TrainingConfig(batch_size=rng.randint(1, 6), seed=seed)
    sampler = TokenBlockSampler(stream, np.ones(count), rng.randint(1, 12), rng.randint(1, 40), is_stateful, settings)
    targets, last_targets = Counter(), None
    for step in range(sampler.steps_per_epoch):
        global_batch = sampler.get_batch(step)
        inputs, shift_labels = (
            torch.cat([batch[key] for batch in global_batch.micro_batches]) for key in ("input_ids", "shift_labels")
        )
        assert torch.equal(shift_labels, (inputs + 1) % count)
        assert global_batch.reuses_hidden_state == (is_stateful and step > 0)
        if global_batch.reuses_hidden_state:
            assert torch.equal(inputs[:, 0], last_targets)
        last_targets = shift_labels[:, -1]
        targets.update(shift_labels.flatten().tolist())
    assert set(targets) == set(range(count))
    assert targets.total() - count < shift_labels.numel()  # only the last batch wraps around
    assert not sampler.get_batch(sampler.steps_per_epoch).reuses_hidden_state


def test_sample_candidates_gives_unbiased_softmax_denominator():
    torch.manual_seed(0)
    rng, counts = np.random.default_rng(0), 1000 // np.arange(1, 101)
    head, state, target = torch.nn.Linear(4, 100), torch.randn(1, 4), torch.tensor([70])
    samples = [sample_candidates(counts, target.numpy(), 30, rng) for _ in range(1000)]
    assert all(70 in sample.ids and len(sample.ids) == 30 for sample in samples)
    # exp(loss) is the denominator over the target's own term.
    estimates = torch.stack(
        [compute_linear_cross_entropy(head, state, target, torch.ones(1), sample).exp() for sample in samples]
    )
    assert estimates.mean().item() == pytest.approx(1 / head(state).softmax(dim=1)[0, 70].item(), rel=0.03)


def test_dropout_scale_increases_linearly_over_ramp_epochs():
    sampler = TokenBlockSampler(
        np.arange(41) % 40, np.ones(40), 5, 99, True, TrainingConfig(batch_size=2, dropout_ramp_epochs=2)
    )
    assert [sampler.get_batch(step).micro_batches[0]["dropout_scale"] for step in (0, 2, 8, 20)] == [0, 0.25, 1, 1]


@pytest.mark.parametrize("max_tokens", [1, 40, 150, 10_000])
def test_length_grouped_sampler_yields_each_pair_once_in_even_micro_batches(max_tokens):
    rng = random.Random(0)
    sources, targets = ([[index] * rng.randint(1, 30) for index in range(101)] for _ in range(2))
    sampler, seen = LengthGroupedBatchSampler(sources, targets, 10, max_tokens, seed=0), []
    for step in range(sampler.steps_per_epoch):
        micro_batches = sampler.get_batch(step).micro_batches
        row_counts = [len(batch["labels"]) for batch in micro_batches]
        assert row_counts == list(map(len, np.array_split(range(sum(row_counts)), len(row_counts))))
        for batch in micro_batches:
            assert torch.equal(batch["input_ids"][:, 0], batch["labels"][:, 0])
            seen += batch["labels"][:, 0].tolist()
    assert sorted(seen) == list(range(101))
