"""Fine-tuning and pretraining GPT-1, against transformers' classes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_gpt1_lstm.batching.collators import Batch, count_distinct_tokens
from hf_gpt1_lstm.batching.samplers import RandomBatchSampler
from hf_gpt1_lstm.models.modeling_heads import compute_swap_indices

from ..checks import check_equal_losses
from ..context import BenchmarkContext, count_matrix_weights
from ..harness import Row, Side
from ..sides import ours, upstream


def select_typical_batches(lengths: Sequence[int], size: int, count: int) -> tuple[list[list[int]], list[list[int]]]:
    """Batches of about the average number of tokens: some with the data's spread of lengths, some of one length.

    The first stand for an epoch in random order, the second for one that is perfectly grouped by length.
    """
    order, required = np.argsort(lengths, kind="stable"), size * count
    mixed = order[((np.arange(required) + 0.5) * len(order) / required).astype(int)]
    totals = np.convolve(np.sort(lengths), np.ones(required), "valid")
    start = np.abs(totals - required * np.mean(lengths)).argmin()
    return mixed.reshape(size, count).T.tolist(), order[start : start + required].reshape(count, size).tolist()


def _build_upstream_implementations(
    context: BenchmarkContext, directory: Path, check: Batch, default: list[Batch], tuned: list[Batch]
) -> list[Side]:
    workload, precision = partial(upstream.update, directory=directory, check=check), context.fast_precision
    return [
        Side(
            "upstream tuned", partial(workload, batches=tuned, precision=precision, fused=True), precision, tuned=True
        ),
        Side("upstream default", partial(workload, batches=default, precision="fp32", fused=False)),
    ]


def build_fine_tuning_case(
    context: BenchmarkContext,
    name: str,
    task: str,
    file: str,
    targets: tuple[float, float],
    size: int = 32,
    rounds_per_repeat: int = 2,  # for each repeat; short turns are noisy, and need more
    **overrides: Any,
) -> Row:
    size = context.select_size(size, 4)
    components, settings, directory = context.prepare_training(
        task, context.model, context.find_file(file), batch_size=size, **overrides
    )
    assert isinstance(components.batch_sampler, RandomBatchSampler)
    examples, delimiter = components.batch_sampler.examples, components.model.config.delimiter_token_id
    assert examples.labels is not None
    labels = examples.labels
    rounds_per_repeat = context.select_size(rounds_per_repeat, 2)
    lengths = [max(map(len, rows)) for rows in examples.rows]
    mixed, grouped = select_typical_batches(lengths, size, rounds_per_repeat * context.repeats + 1)
    checked = mixed[0][:: size // 2]

    def build_global_batch(indices: list[int]) -> Any:
        selected = replace(examples, rows=[examples.rows[i] for i in indices], labels=[labels[i] for i in indices])
        return RandomBatchSampler(selected, settings).get_batch(0)

    def build_upstream_batch(indices: list[int]) -> Batch:
        """(examples, rows, length), with a similarity pair in both orders."""
        batch = examples.collate(indices)
        if examples.has_options:
            return batch
        ids, mask = batch["input_ids"], batch["attention_mask"]
        rows = (
            [ids, ids.gather(1, compute_swap_indices(ids, mask.bool(), delimiter))] if task == "similarity" else [ids]
        )
        return batch | {"input_ids": torch.stack(rows, 1), "attention_mask": torch.stack([mask] * len(rows), 1)}

    start: dict[str, Any] = {"directory": directory, "check": examples.collate(checked)}
    rounds = [[build_global_batch(indices)] for indices in mixed]
    sides = [Side("ours", partial(ours.update, **start, rounds=rounds, settings=settings), context.fast_precision)]
    if not examples.has_options:
        rows = [{"input_ids": examples.rows[i][0], "label": labels[i]} for batch in mixed for i in batch]
        workload = partial(ours.trainer, **start, rows=rows, batch_size=size)
        sides.append(Side("ours under Trainer", workload, context.fast_precision))
    ratios = [
        (side.name, f"upstream {kind}", targets[n]) for side in sides for n, kind in enumerate(("default", "tuned"))
    ]
    # The first batch is the warm-up. The slowest side gets a small one, and one turn a repeat.
    few = [mixed[0][::4], *mixed[rounds_per_repeat // 2 :: rounds_per_repeat]]
    default, tuned = (list(map(build_upstream_batch, batches)) for batches in (few, grouped))
    tokens = sum(examples.pass_count * count_distinct_tokens(examples.rows[i]) for i in np.ravel(mixed)) / len(mixed)
    return Row(
        f"one update on {size} examples of {name}, with λ = 0.5, dropout, clipping and AdamW",
        sides + _build_upstream_implementations(context, directory, build_upstream_batch(checked), default, tuned),
        check_equal_losses,
        ratios,
        demand=[(6 * tokens * sum(count_matrix_weights(components.model)), 0)],
    )


def build_pretraining_case(context: BenchmarkContext) -> Row:
    size, length = 2, context.select_size(512, 32)
    components, settings, directory = context.prepare_training(
        "lm", context.model, context.find_file("ptb/ptb.valid.txt"), batch_size=size, max_length=length
    )
    updates = [components.batch_sampler.get_batch(step) for step in range(context.repeats + 1)]
    batches = [{"input_ids": torch.cat([part["input_ids"] for part in update.micro_batches])} for update in updates]
    ids = batches[0]["input_ids"][:1, :64]
    rounds, check = [[update] for update in updates], {"input_ids": ids, "labels": ids}
    workload = partial(ours.update, directory=directory, check=check, rounds=rounds, settings=settings)
    return Row(
        f"GPT-1 updates on {size} rows of {length} tokens, with dropout, clipping and AdamW",
        [
            Side("ours", workload, context.fast_precision),
            *_build_upstream_implementations(context, directory, {"input_ids": ids}, batches, batches),
        ],
        check_equal_losses,
        [("ours", "upstream default", 4), ("ours", "upstream tuned", 1.5)],
        (size * length, "tokens/s"),
        [(6 * size * length * sum(count_matrix_weights(components.model)), 0)],
    )
