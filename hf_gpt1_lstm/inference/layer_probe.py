"""A linear probe of a frozen GPT-1, which measures how much each layer's pooled states say about the labels.

The probe is kernel ridge regression with one linear kernel for each group of features, the means or the maxima of one
layer. N: rows, G: groups, C: targets, D: width.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_gpt1_lstm.batching.collators import EncodedExamples
from hf_gpt1_lstm.inference.calibration import Estimate
from hf_gpt1_lstm.inference.forward_passes import iter_inference_batches
from hf_gpt1_lstm.models.kernels_linear import use_prepacked_weights
from hf_gpt1_lstm.models.layer_pooling import LayerPooler, pool_layer_states

MAX_PROBE_ROWS = 1000
WEIGHT_ITERATIONS = 10  # stopping before convergence keeps the weights of a small sample near uniform
VARIANCE_FLOOR = 0.1  # of a group's mean variance, so that a nearly constant feature is not amplified
MIN_EXPLAINED_VARIANCE = 0.05  # a probe that explains less is no evidence against any block
TOLERANCE = 0.05  # the loss from dropping blocks, relative to both the explained and the unexplained variance
EXTRA_BLOCKS = 2  # fine-tuning gains from blocks that add nothing while frozen
BASE_SCALE = 5.0
MIN_ESTIMATE_ROWS = 20


def fit_layer_pooler(model: Any, examples: EncodedExamples, can_drop_blocks: bool) -> None:
    """Fit `model.pooler` to a sample of `examples`, drop the top blocks that add nothing, and zero the head.

    A head that starts at the probe's solution fits the training rows already, so the blocks would learn little.
    """
    indices = torch.randperm(len(examples))[:MAX_PROBE_ROWS].tolist()
    features = compute_pooled_states(model, replace(examples, rows=[examples.rows[i] for i in indices], labels=None))
    targets = torch.tensor([(examples.labels or ())[index] for index in indices])
    labels = None
    if model.config.problem_type == "single_label_classification" and targets.ndim == 1:
        labels, targets = targets, F.one_hot(targets, model.score.out_features)
    targets = targets.reshape(len(indices), -1).double()
    targets = (targets - targets.mean(dim=0)).float()

    mean, variance = features.mean(dim=0), features.var(dim=0, correction=0)  # (layers, 2, D)
    variance = variance + VARIANCE_FLOOR * variance.mean(dim=-1, keepdim=True)
    scale = variance.rsqrt().where(variance > 1e-8, 1.0)
    groups = ((features - mean) * scale).flatten(1, 2).transpose(0, 1)  # (G, N, D)
    weights, block_count, estimate = torch.ones(len(groups)), model.config.n_layer, None
    if targets.any():
        kernels, targets = groups @ groups.mT / groups.shape[-1], targets / targets.square().mean().sqrt()
        weights, noise = fit_kernel_weights(kernels, targets)
        block_count = select_block_count(kernels, weights, noise, targets) if can_drop_blocks else block_count
        if labels is not None:
            estimate = estimate_left_out_scores(kernels, targets, labels, [examples.rows[i][0] for i in indices])

    # Under Adam the scale sets how fast the logits change, and more classes need a wider range of logits.
    total_scale = BASE_SCALE * (1 + math.log(model.score.out_features))
    group_scales = weights.sqrt().view(-1, 2, 1)[: block_count + 1]
    del model.base_model.h[block_count:]
    model.config.n_layer, model.pooler = block_count, LayerPooler(block_count, model.config.n_embd)
    model.pooler.probe_estimate = estimate
    model.pooler.mean.copy_(mean[: block_count + 1])
    model.pooler.scale.copy_(scale[: block_count + 1] * group_scales * total_scale / group_scales.sum())
    model.score = nn.Linear(model.pooler.mean.numel(), model.score.out_features, bias=False)
    nn.init.zeros_(model.score.weight)


@torch.no_grad()
def compute_pooled_states(model: Any, examples: EncodedExamples) -> Tensor:
    """(N, layers, 2, D), without dropout."""
    results: dict[int, Tensor] = {}
    with use_prepacked_weights(model.eval()):
        for indices, batch in iter_inference_batches(model, examples, None):
            encoded = model.encode_inputs(**batch)
            pooled = pool_layer_states(encoded.output.hidden_states, encoded.attention_mask)
            results.update(zip(indices, pooled.cpu(), strict=True))
    return torch.stack([results[index] for index in range(len(examples))])


def fit_kernel_weights(kernels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The weights (G,) of `kernels` (G, N, N), and the noise variance, that raise the marginal likelihood.

    Each iteration multiplies a weight by the ratio of the two terms of its gradient, which is 1 at the maximum.
    """
    weights, noise = torch.full((len(kernels),), 1 / len(kernels)), torch.tensor(1.0)
    for _ in range(WEIGHT_ITERATIONS):
        precision = _invert_covariance(kernels, weights, noise)
        coefficients = precision @ targets
        outer = coefficients @ coefficients.T / targets.shape[1]
        fit, complexity = (kernels.flatten(1) @ matrix.flatten() for matrix in (outer, precision))
        weights = (weights * fit / complexity.clamp(min=1e-12)).clamp(min=1e-6)
        noise = (noise * outer.trace() / precision.trace()).clamp(min=0.01)
    return weights, noise


def compute_explained_variance(kernels: Tensor, weights: Tensor, noise: Tensor, targets: Tensor) -> float:
    """Leave-one-out R² for `targets` of unit variance, in closed form."""
    return 1 - _compute_residuals(_invert_covariance(kernels, weights, noise), targets).square().mean().item()


def estimate_left_out_scores(
    kernels: Tensor, targets: Tensor, labels: Tensor, rows: list[list[int]]
) -> Estimate | None:
    """Leave-one-out scores, in units of the margin on training rows, with their labels. None for too few rows.

    A copy of a row would leak its label, and the only row of a class cannot be predicted, so both are omitted.
    """
    indices = torch.tensor(list({tuple(row): index for index, row in enumerate(rows)}.values()))
    indices = indices[labels[indices].bincount()[labels[indices]] > 1]
    if len(indices) < MIN_ESTIMATE_ROWS:
        return None
    kernels, targets, labels = kernels[:, indices[:, None], indices], targets[indices], labels[indices]
    weights, noise = fit_kernel_weights(kernels, targets)
    precision = _invert_covariance(kernels, weights, noise)
    margin = compute_margin(targets - noise * precision @ targets, labels)
    return (targets - _compute_residuals(precision, targets)) / margin, labels


def _compute_residuals(precision: Tensor, targets: Tensor) -> Tensor:
    """Each row's error when it is left out of the fit."""
    return precision @ targets / precision.diagonal()[:, None]


def compute_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean lead of the correct class over the mean of the classes."""
    return (logits.gather(1, labels[:, None]).mean() - logits.mean()).clamp(min=1e-6)


def select_block_count(kernels: Tensor, weights: Tensor, noise: Tensor, targets: Tensor) -> int:
    """The fewest blocks whose probe nearly equals that of all blocks, plus `EXTRA_BLOCKS`, and at least a third."""
    max_count = len(kernels) // 2 - 1
    if (explained := compute_explained_variance(kernels, weights, noise, targets)) < MIN_EXPLAINED_VARIANCE:
        return max_count
    threshold = explained - TOLERANCE * min(explained, 1 - explained)
    for block_count in range(max(max_count // 3, EXTRA_BLOCKS), max_count):
        end = 2 * (block_count - EXTRA_BLOCKS + 1)
        kept = weights[:end] * weights.sum() / weights[:end].sum()
        if compute_explained_variance(kernels[:end], kept, noise, targets) >= threshold:
            return block_count
    return max_count


def _invert_covariance(kernels: Tensor, weights: Tensor, noise: Tensor) -> Tensor:
    """The constant kernel is the intercept."""
    covariance = torch.tensordot(weights, kernels, dims=1).double() + noise * torch.eye(kernels.shape[-1]) + 1
    return torch.linalg.inv(covariance).float()
