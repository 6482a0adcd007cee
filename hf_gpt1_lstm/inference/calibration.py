"""A classifier's calibration, `logits / temperature + bias`, fitted to its logits and labels. N: rows, C: classes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

MAX_LOG_TEMPERATURE = math.log(20)  # the temperature of a model at chance would diverge
MAX_THRESHOLD_SHIFT = 2.0
MASKED_LOGIT = -1e9
DEFAULT_ADJUSTMENT_FRACTION = 0.5  # more can cost accuracy, and with less a rare class is hardly predicted
MIN_IMBALANCE_RATIO = 3  # a class is rare if the most frequent outcome is this many times as frequent

type Estimate = tuple[Tensor, Tensor]  # logits like those of new rows, and their labels


@dataclass(frozen=True)
class Calibration:
    temperature: float
    bias: Tensor  # (C,)

    def apply(self, logits: Tensor) -> Tensor:
        return logits / self.temperature + self.bias

    def update_config(self, config: PreTrainedConfig) -> None:
        """Apply this calibration after the one that `config` has, with which the logits were computed."""
        bias = self.apply(torch.tensor(config.logit_bias or [0.0]))
        config.logit_temperature *= self.temperature
        config.logit_bias = bias.tolist() if bias.any() else None


def initialize_calibration(config: PreTrainedConfig, trained: PreTrainedConfig | None, labels: Sequence | None) -> None:
    """The calibration is part of the model, so training continues with that of the `trained` head.

    A softmax's bias only favors rare classes and would accumulate over runs, so it is dropped and fitted again, except
    in a `matches_pairs` model without a separate linear term, where it may be the head's intercept.
    A new class of a multi-label head starts at its prior log-odds, which the weights would be slow to learn.
    """
    bias = torch.zeros(len(config.id2label or ()))
    if is_multi_label := config.problem_type == "multi_label_classification":
        vectors = torch.tensor(labels)
        bias = compute_priors(vectors, len(bias)).logit(eps=1 / (len(vectors) + 2))
    if trained is not None:
        config.logit_temperature = trained.logit_temperature
        has_intercept = getattr(trained, "matches_pairs", False) and not trained.linear_ngram_count
        has_bias = (is_multi_label or has_intercept) and len(trained.logit_bias or ()) == trained.num_labels
        bias[: trained.num_labels] = torch.tensor(trained.logit_bias if has_bias else 0.0)
    config.logit_bias = bias.tolist() if bias.any() else None


def fit_calibration(logits: Tensor, labels: Tensor, priors: Tensor | None, is_held_out: bool) -> Calibration:
    """`logits` is (N, C), and `labels` has class ids (N,) or multi-hot vectors (N, C).

    `priors` has each class's frequency in training, and is None for multiple choice. Unless the rows `is_held_out`,
    the model's confidence in them says nothing about new rows, so only rare classes are adjusted.
    """
    temperature, shift = 1.0, 0.0
    if is_held_out and labels.ndim == 1:
        temperature = fit_temperature(logits, labels)
    elif is_held_out:
        temperature, shift = fit_platt_scaling(logits, labels)
        shift += compute_threshold_shift(logits, labels)
    bias = torch.full(logits.shape[1:], shift)
    if priors is not None:
        bias += compute_rare_class_bias(logits / temperature + bias, labels, priors, is_held_out)
    if is_held_out and labels.ndim == 1 and bias.any():  # the bias has changed the confidences
        correction = fit_temperature(logits / temperature + bias, labels)
        temperature, bias = temperature * correction, bias / correction
    return Calibration(temperature, bias)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Temperature scaling (Guo et al. 2017), for the likelihood that each prediction is correct.

    The likelihood of the labels would be dominated by a few mislabeled rows, and leave the others underconfident.
    One pseudo-count for each outcome keeps the temperature above 0 where every row is correct.
    """
    logits = logits.double().clamp(min=MASKED_LOGIT)  # a question with fewer options
    best_logits, predictions = logits.max(dim=1, keepdim=True)
    differences = (logits - best_logits).scatter(1, predictions, MASKED_LOGIT)
    if not (has_alternative := differences.amax(dim=1) > MASKED_LOGIT / 2).any():
        return 1.0
    differences, is_correct = differences[has_alternative], (predictions[:, 0] == labels)[has_alternative]
    targets = (is_correct.double() * len(is_correct) + 1) / (len(is_correct) + 2)

    def compute_loss(scale: Tensor, _: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(-(differences * scale).logsumexp(dim=1), targets)

    return _fit_scale_and_shift(compute_loss)[0]


def fit_platt_scaling(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """One temperature and one shift for all sigmoids, with the smoothed targets of Platt (1999)."""
    logits, labels = logits.double(), labels.double()
    positive_count, negative_count = labels.sum(), (1 - labels).sum()
    targets = torch.where(labels > 0, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))
    return _fit_scale_and_shift(
        lambda scale, shift: F.binary_cross_entropy_with_logits(logits * scale + shift, targets)
    )


def _fit_scale_and_shift(compute_loss: Callable[[Tensor, Tensor], Tensor]) -> tuple[float, float]:
    """The temperature and the shift that minimize `compute_loss(1 / temperature, shift)`."""

    def compute_scale(value: Tensor) -> Tensor:
        return torch.exp(MAX_LOG_TEMPERATURE * torch.sin(value / MAX_LOG_TEMPERATURE))  # smooth and bounded

    value, shift = minimize_loss(lambda parameters: compute_loss(compute_scale(parameters[0]), parameters[1]), 2)
    return 1 / compute_scale(value).item(), shift.item()


@torch.enable_grad()
def minimize_loss(compute_loss: Callable[[Tensor], Tensor], parameter_count: int) -> Tensor:
    """The fp64 parameters that L-BFGS finds, starting from zeros."""
    parameters = torch.zeros(parameter_count, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe")

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        (loss := compute_loss(parameters)).backward()
        return loss.detach()

    optimizer.step(compute_gradients)
    return parameters.detach()


def compute_threshold_shift(logits: Tensor, labels: Tensor) -> float:
    """The shift that moves the threshold of calibrated sigmoids from 0.5 to half of the best attainable micro F1.

    That threshold maximizes F1 (Lipton et al. 2014), and varies less between samples than the best one on the rows.
    """
    match_counts = labels.flatten()[logits.flatten().argsort(descending=True)].cumsum(dim=0)
    best_f1 = (2 * match_counts / (torch.arange(1, labels.numel() + 1) + labels.sum())).max()
    return min(-(best_f1 / 2).logit().item(), MAX_THRESHOLD_SHIFT)


def compute_rare_class_bias(logits: Tensor, labels: Tensor, priors: Tensor, is_held_out: bool) -> Tensor:
    """(C,): for each rare class, the least bias with which it is predicted at least half as often as it occurs.

    The limit is the logit adjustment of Menon et al. (2021), which cancels the class prior. Training rows are
    predicted too well to show the need, so a softmax class without held-out rows gets a fixed fraction of that.
    """
    is_multi_label, bias = labels.ndim == 2, torch.zeros(logits.shape[1])
    ratios = (1 - priors if is_multi_label else priors.max()) / priors
    supports = labels.sum(dim=0) if is_multi_label else labels.bincount(minlength=len(bias))
    is_rare = (ratios >= MIN_IMBALANCE_RATIO) & (priors > 0)
    if not is_multi_label:
        bias = (DEFAULT_ADJUSTMENT_FRACTION * ratios.log()).where(is_rare & (supports * is_held_out == 0), 0)
    best_logits = torch.zeros(len(logits)) if is_multi_label else (logits + bias).amax(dim=1)
    class_ids = (is_rare & (supports > 0)).nonzero().flatten().tolist()
    for class_id in sorted(class_ids, key=lambda class_id: ratios[class_id]):
        margins = (best_logits - logits[:, class_id]).sort().values
        min_count = math.ceil(supports[class_id] / 2)
        if (logits[:, class_id] + bias[class_id] >= best_logits).sum() < min_count:
            # Halfway to the next row's margin, so that the decision is not on the boundary.
            bias[class_id] = margins[min_count - 1 : min_count + 1].mean().clamp(max=ratios[class_id].log())
            if not is_multi_label:
                best_logits = best_logits.maximum(logits[:, class_id] + bias[class_id])
    return bias


def compute_priors(labels: Tensor, class_count: int) -> Tensor:
    """(C,): the fraction of the rows that have each class."""
    return (labels.sum(dim=0) if labels.ndim == 2 else labels.bincount(minlength=class_count)) / len(labels)
