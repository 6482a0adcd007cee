"""The probe against refitted ridge regressions, and on features whose informative layer is known."""

import pytest
import torch

from hf_gpt1_lstm.inference.layer_probe import (
    compute_explained_variance,
    estimate_left_out_scores,
    fit_kernel_weights,
    select_block_count,
)


def create_problem(informative_group, row_count=500):
    """The kernels of 12 blocks, and targets that only one group of features predicts."""
    generator = torch.Generator().manual_seed(0)
    groups = torch.randn(26, row_count, 8, generator=generator)
    targets = torch.randn(row_count, 2, generator=generator) / 2
    if informative_group is not None:
        targets += groups[informative_group, :, :2]
    targets -= targets.mean(dim=0)
    return groups @ groups.mT / 8, targets / targets.square().mean().sqrt()


def test_explained_variance_equals_refitting_without_each_row():
    kernels, targets = create_problem(3, row_count=20)
    weights, noise = fit_kernel_weights(kernels, targets)
    covariance, errors = torch.einsum("g,gij->ij", weights, kernels) + 1, []
    for index in range(20):
        others = torch.arange(20) != index
        coefficients = torch.linalg.solve(covariance[others][:, others] + noise * torch.eye(19), targets[others])
        errors.append(targets[index] - covariance[index, others] @ coefficients)
    expected = 1 - torch.stack(errors).square().mean().item()
    assert compute_explained_variance(kernels, weights, noise, targets) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("layer", "expected_block_count"), [(0, 4), (5, 7), (11, 12), (None, 12)])
def test_blocks_are_kept_up_to_two_above_the_informative_layer(layer, expected_block_count):
    kernels, targets = create_problem(None if layer is None else 2 * layer + 1)
    weights, noise = fit_kernel_weights(kernels, targets)
    assert select_block_count(kernels, weights, noise, targets) == expected_block_count
    assert layer is None or weights.argmax() == 2 * layer + 1


def test_left_out_scores_omit_copies_and_classes_of_one_row():
    torch.manual_seed(0)
    indices = torch.arange(41).repeat(3)
    features, labels = torch.randn(41, 64)[indices], torch.tensor([0, 1] * 20 + [2])[indices]
    arguments = (features @ features.T / 64)[None], torch.eye(3)[labels] - 1 / 3, labels
    scores, scored_labels = estimate_left_out_scores(*arguments, indices[:, None].tolist())
    assert scored_labels.tolist() == [0, 1] * 20 and (scores.argmax(dim=1) == scored_labels).float().mean() < 0.7
    assert estimate_left_out_scores(*arguments, (indices[:, None] % 4).tolist()) is None
