"""Fitting a classifier's linear term, after its network. N: rows, C: classes, F: features.

The two are trained apart and their logits are added, since an ensemble gains from errors that are independent.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import TokenizersBackend

from hf_gpt1_lstm.batching.collators import EncodedExamples
from hf_gpt1_lstm.inference.calibration import Estimate, compute_priors, minimize_loss
from hf_gpt1_lstm.inference.linear_models import Features, compute_explained_variance, fit_members
from hf_gpt1_lstm.loading import ngram_tables
from hf_gpt1_lstm.models.linear_terms import NgramClassifier, OverlapClassifier, build_linear_term

MAX_NGRAMS = 2**18
MAX_TOKEN_CLASS_PRODUCT = 40_000_000  # bounds the time of one binary fit for each class
NAIVE_BAYES_FRACTION, MIN_NAIVE_BAYES_FRACTION = 0.3, 0.01
FOLD_COUNT = 5
MIN_SKILL = 1 / 3
MAX_RELEVANCE_ROWS, EXPLAINED_VARIANCE_FLOOR = 500, 0.1

type TokenRows = Sequence[Sequence[int]]


class Ensemble(NamedTuple):
    logits: Tensor  # of the validation rows
    estimate: Estimate | None  # without held-out rows, for the calibration


@torch.no_grad()
def add_linear_term(
    model: Any,
    tokenizer: TokenizersBackend,
    train: EncodedExamples,
    valid: EncodedExamples,
    logits: Tensor,  # the network's, of `valid`
    is_held_out: bool,
) -> Ensemble:
    """Fit `model.ngram_score` to `train`, and weight it against the network."""
    config, class_count = model.config, logits.shape[1]
    labels, valid_labels = np.array(train.labels), torch.tensor(valid.labels)
    if is_regression := config.problem_type == "regression":  # the head adds the term to standardized scores
        mean, std = config.score_mean, config.score_std
        labels, valid_labels, logits = (labels - mean) / std, (valid_labels - mean) / std, (logits - mean) / std
    is_single_label = labels.ndim == 1 and not is_regression
    max_tokens = min(ngram_tables.MAX_SAMPLE_TOKENS, MAX_TOKEN_CLASS_PRODUCT // class_count)
    classes = labels.tolist() if is_single_label else ()
    indices = ngram_tables.sample_row_indices([ids for (ids,) in train.rows], max_tokens, classes)
    rows, labels = [train.rows[index][0] for index in indices], labels[indices]
    spellings = ngram_tables.build_spellings(tokenizer, config.vocab_size)
    max_size = min(MAX_NGRAMS, ngram_tables.MAX_TABLE_WEIGHTS // class_count)
    delimiter_id = config.delimiter_token_id if config.ngram_overlap else None
    term = build_linear_term(config, ngram_tables.build_extractor(spellings, rows, max_size, delimiter_id))

    features = compute_features(term, rows, delimiter_id)
    weights, biases = fit_members(features, labels, class_count)
    scores = compute_scores(compute_features(term, [ids for (ids,) in valid.rows], delimiter_id), weights, biases)
    # Naive Bayes helps with two classes (Wang and Manning 2012). With more, only validation can give it weight.
    fraction = NAIVE_BAYES_FRACTION if class_count == 2 else MIN_NAIVE_BAYES_FRACTION
    factors = config.ngram_weight * torch.tensor([1.0] if len(weights) == 1 else [1 - fraction, fraction])
    if isinstance(term, OverlapClassifier):
        factors *= compute_overlap_relevance(term, rows, features, labels)
    estimate = None
    if is_held_out:
        factors = fit_ensemble_weights(logits, scores, valid_labels, factors)
    elif len(weights) == 2 and valid is train and getattr(config, "bidirectional", False):
        # A network from scratch has only these n-grams as input, so their cross-validation estimates its accuracy.
        fold_scores, fold_labels = cross_validate(features, labels, assign_folds(rows, labels), class_count)
        if len(fold_labels) >= FOLD_COUNT:
            fold_logits, linear_logits = (torch.tensordot(factors, part, dims=1) for part in (fold_scores, scores))
            noise_factor = compute_noise_factor(fold_logits.argmax(dim=1).numpy(), fold_labels)
            scale = _compute_spread(logits + noise_factor * linear_logits) / _compute_spread(linear_logits)
            factors, estimate = noise_factor * factors, (scale * fold_logits, torch.from_numpy(fold_labels))
    if is_regression or config.ngram_overlap:  # a regression predicts on the network's scale, so they are averaged
        divisor = 1 + factors.sum().item()
        model.score.weight.div_(divisor)
        config.logit_bias = config.logit_bias and [value / divisor for value in config.logit_bias]
        factors, logits = factors / divisor, logits / divisor

    # The head divides the sum by the temperature that the network was trained with.
    term.weight = torch.tensordot(factors * config.logit_temperature, weights, dims=1)
    term.bias = factors * config.logit_temperature @ biases
    config.linear_ngram_count, model.ngram_score = len(term.extractor.keys), term.to(model.device)
    logits = logits + torch.tensordot(factors, scores, dims=1)
    return Ensemble(logits * config.score_std + config.score_mean, estimate)


def compute_features(term: NgramClassifier | OverlapClassifier, rows: TokenRows, delimiter_id: int | None) -> Features:
    """(N, F), exactly as `term` computes them in `forward`."""
    from scipy import sparse

    batches = (term.extractor(*batch, delimiter_id) for batch in ngram_tables.iter_batches(rows))
    if isinstance(term, OverlapClassifier):
        return torch.cat(list(map(term.compute_features, batches))).double().numpy()
    blocks = []
    for ngrams in batches:
        *indices, values = map(Tensor.numpy, term.compute_tfidf(ngrams))
        blocks.append(sparse.csr_matrix((values, indices), shape=(len(ngrams.word_counts), len(term.weight))))
    return sparse.vstack(blocks, format="csr", dtype=np.float64)


def compute_overlap_relevance(
    term: OverlapClassifier, rows: TokenRows, overlaps: Features, labels: np.ndarray
) -> float:
    """1, or less if the pairs' words predict the labels better than their overlap does: only the network reads them."""
    sample = slice(None, None, 1 + len(rows) // MAX_RELEVANCE_ROWS)
    labels = labels[sample]
    is_class_id = labels.ndim == 1 and len(term.bias) > 1
    targets = (labels[:, None] == np.unique(labels) if is_class_id else labels).astype(float)
    contents = compute_features(NgramClassifier(term.extractor, 1), rows[sample], None)
    by_overlap, by_content = (
        EXPLAINED_VARIANCE_FLOOR + compute_explained_variance(part, targets) for part in (overlaps[sample], contents)
    )
    return min(by_overlap / by_content, 1) ** 2


def compute_scores(features: Features, weights: Tensor, biases: Tensor) -> Tensor:
    """(members, N, C)."""
    return torch.from_numpy(np.stack([features @ weight for weight in weights.numpy()])).float() + biases[:, None]


def assign_folds(rows: TokenRows, labels: np.ndarray) -> np.ndarray:
    """(N,): stratified fold indices. Equal rows share a fold, or their labels would leak."""
    group_indices: dict[tuple[int, ...], int] = {}
    for index in labels.argsort(kind="stable"):
        group_indices.setdefault(tuple(rows[index]), len(group_indices))
    return np.array([group_indices[tuple(row)] % FOLD_COUNT for row in rows])


def cross_validate(
    features: Features, labels: np.ndarray, folds: np.ndarray, class_count: int
) -> tuple[Tensor, np.ndarray]:
    """The scores (members, rows, C) and labels of the rows whose class is also in other folds, fitted on those."""
    scores, is_scored = torch.empty(2, len(labels), class_count), np.zeros(len(labels), dtype=bool)
    for is_in_fold in folds == np.arange(FOLD_COUNT)[:, None]:
        if (is_held_out := is_in_fold & np.isin(labels, labels[~is_in_fold])).any():
            members = fit_members(features[~is_in_fold], labels[~is_in_fold], class_count)
            scores[:, torch.from_numpy(is_held_out)] = compute_scores(features[is_held_out], *members)
            is_scored |= is_held_out
    return scores[:, torch.from_numpy(is_scored)], labels[is_scored]


@torch.no_grad()
def prepare_continued_term(model: Any, train: EncodedExamples, trained_class_count: int, is_pair: bool) -> None:
    """Remove the term of a trained head if `train` can replace it. Otherwise keep it, and fit no other.

    A text's classes need half as many rows as the term had. A term that is averaged with the network would erase
    most of it, so it needs twice as many.
    """
    config, labels = model.config, torch.tensor(train.labels)
    is_regression, term = config.problem_type == "regression", getattr(model, "ngram_score", None)
    fitted_count = 0 if term is None else (term.extractor.idf[-1] - 1).expm1() / (2 if config.ngram_overlap else 1)
    has_rows = 0 < 2 * fitted_count <= len(train) if is_pair or is_regression else fitted_count <= 2 * len(train)
    priors = torch.ones(1) if is_regression else compute_priors(labels, model.score.out_features)
    if not (has_rows and priors.all()):
        config.ngram_weight = 0.0
        if isinstance(term, OverlapClassifier) and labels.ndim == 1:  # its scores include the priors of the classes
            term.bias[trained_class_count:] += (priors / priors.max())[trained_class_count:].clamp(min=1e-3).log()
    elif term is not None:
        del model.ngram_score
        config.linear_ngram_count, config.logit_temperature = 0, 1.0


def compute_noise_factor(predictions: np.ndarray, labels: np.ndarray) -> float:
    """The factor of the linear term's weight. The less the n-grams predict, the more the network has overfitted.

    It is the inverse square of the skill, which is 0 at the majority baseline and 1 without errors, on a log scale.
    """
    accuracy, baseline = (predictions == labels).mean(), np.bincount(labels).max() / len(labels)
    skill = 1 - np.log(accuracy) / np.log(baseline) if accuracy > baseline else 0
    return float(max(skill, MIN_SKILL) ** -2)


def _compute_spread(logits: Tensor) -> Tensor:
    return logits.std(dim=1).mean().clamp(min=1e-6)


def fit_ensemble_weights(logits: Tensor, scores: Tensor, labels: Tensor, defaults: Tensor) -> Tensor:
    """The weights of the members' `scores` (members, N, C), relative to that of the network's `logits`.

    They maximize the likelihood of `labels` under a log-normal prior around `defaults`, which a few rows barely move.
    """
    scores = torch.cat([logits[None], scores * defaults[:, None, None]]).double()

    def compute_loss(parameters: Tensor) -> Tensor:
        log_weights, shift = parameters[:-1], parameters[-1]
        combined = torch.tensordot(log_weights.clamp(max=10).exp(), scores, dims=1) + shift
        if labels.ndim == 2:
            loss = F.binary_cross_entropy_with_logits(combined, labels.double(), reduction="sum")
        elif labels.is_floating_point():
            loss = (combined[:, 0] - labels).square().sum()
        else:
            loss = F.cross_entropy(combined, labels, reduction="sum")
        return loss + log_weights.square().sum() / 2

    log_weights = minimize_loss(compute_loss, len(scores) + 1)[:-1]
    return defaults * (log_weights[1:] - log_weights[0]).exp().float()
