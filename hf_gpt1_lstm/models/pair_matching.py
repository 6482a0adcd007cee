"""Comparing two texts: by the n-grams that they share, and by attention from each to the other (Chen et al. 2017).

Texts 2i and 2i + 1 are a pair. T: texts, W: words in a text, E: embedding size, D: `config.word_state_size`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_lstm import LSTMConfig
from .kernels_ops import dropout
from .ngrams import CATEGORY_COUNT, KEY_LIMIT, KIND_COUNT, Category, Kind, Ngrams

OVERLAP_FEATURE_COUNT = 4
ATTENTION_TEMPERATURE = 0.1  # of cosines
TYPICAL_IDF = 8


def swap_texts(values: Tensor) -> Tensor:
    """(T, ...): each text gets the values of the other text of its pair."""
    return values.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def compute_overlap(ngrams: Ngrams, idf: Tensor, padded_indices: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The fractions of n-grams that occur in the other text. N-grams that training never saw match too.

    Returns (T, W, 4): for each word, the fractions of its character n-grams, itself and its bigram, and its idf; and
    (T, 24): for each text, the fractions by kind, plain and weighted by idf², and its numbers of words: all, the
    unmatched, and by category the matched and the unmatched, since a different number or name weighs most.
    """
    keys = ngrams.keys
    texts, kinds = ngrams.text_indices[ngrams.word_indices], keys % KIND_COUNT
    present = F.pad((texts * KEY_LIMIT + keys).sort().values, (0, 1), value=2**62)
    queries = (texts + 1 - 2 * (texts % 2)) * KEY_LIMIT + keys
    is_shared = present[torch.searchsorted(present, queries)] == queries

    def sum_by_kind(groups: Tensor, group_count: int, values: Tensor) -> Tensor:
        totals = values.new_zeros(group_count * KIND_COUNT).scatter_add(0, groups * KIND_COUNT + kinds, values)
        return totals.view(-1, KIND_COUNT)[:, : Kind.SHAPE.value]

    word, ones = Kind.WORD.value, torch.ones_like(idf)
    shared, total = (sum_by_kind(padded_indices, mask.numel(), values) for values in (idf * is_shared, idf))
    character_fractions = shared[:, :word].sum(1, keepdim=True) / total[:, :word].sum(1, keepdim=True).clamp(min=1)
    by_word = [character_fractions, shared[:, word:] / total[:, word:].clamp(min=1), total[:, word, None] / TYPICAL_IDF]

    first_categories = keys // (KIND_COUNT * CATEGORY_COUNT) * (kinds == Kind.SHAPE.value)
    categories = padded_indices.new_zeros(mask.numel()).scatter_add(0, padded_indices, first_categories)
    word_categories = torch.arange(Category.SYMBOL.value, Category.UPPERCASE.value + 1, device=mask.device)
    has_category, is_matched = categories[:, None] == word_categories, shared[:, word, None] > 0
    by_category = torch.cat([has_category & is_matched, has_category & ~is_matched], dim=1).unflatten(0, mask.shape)

    shared, total = (sum_by_kind(texts, mask.shape[0], values) for values in (ones * is_shared, ones))
    weighted_shared, weighted_total = (
        sum_by_kind(texts, mask.shape[0], values) for values in (idf**2 * is_shared, idf**2)
    )
    fractions = torch.cat([shared / total.clamp(min=1), weighted_shared / weighted_total.clamp(min=1)], dim=1)
    counts = torch.stack([total[:, word], total[:, word] - shared[:, word]], dim=1)
    counts = torch.cat([counts, by_category.float().sum(dim=1)], dim=1)
    return torch.cat(by_word, dim=1).unflatten(0, mask.shape), torch.cat([fractions, counts.log1p() / 4], dim=1)


def combine_overlaps(overlap: Tensor) -> Tensor:
    """(T, 72): a text's overlap (T, 24), then its geometric mean with and its distance from the other text's.

    They are scaled to about zero mean and unit variance.
    """
    other = swap_texts(overlap)
    return torch.cat([4 * overlap - 2, 4 * (overlap * other).sqrt() - 2, 8 * (overlap - other).abs()], dim=1)


class PairMatcher(nn.Module):
    """Each text's features, relative to the other text. The sum of a pair's two rows is symmetric."""

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__()
        self.config, size = config, config.matcher_size
        self.word_gate = nn.Linear(config.embedding_size, 1)
        self.compare = nn.Linear(config.word_state_size + 2 * config.embedding_size + OVERLAP_FEATURE_COUNT + 1, size)
        self.combine = nn.Linear(config.output_size - size + 4 * size, size)

    def forward(
        self, embeddings: Tensor, word_states: Tensor, mask: Tensor, word_overlap: Tensor, text_overlap: Tensor
    ) -> Tensor:
        """(T, config.output_size)."""
        word_overlap, text_overlap = word_overlap.to(embeddings.dtype), text_overlap.to(embeddings.dtype)
        directions = F.normalize(embeddings, dim=-1)  # (T, W, E)
        cosines = (directions @ swap_texts(directions).mT).masked_fill(~swap_texts(mask)[:, None], -4)  # (T, W, W)
        best_cosines = cosines.max(dim=-1, keepdim=True).values.clamp(min=0)
        aligned = (cosines / ATTENTION_TEMPERATURE).softmax(dim=-1) @ swap_texts(embeddings)
        aligned = aligned * swap_texts(mask)[:, :1, None]

        # Two similarities of the learned embeddings, which unlike the overlap can match synonyms.
        weights = word_overlap[..., -1:] * (self.word_gate(embeddings) / 4).exp()  # (T, W, 1), zero at padding
        centroids = F.normalize((weights * directions).sum(dim=1), dim=-1)
        centroid_cosines = (centroids * swap_texts(centroids)).sum(dim=-1, keepdim=True)
        coverage = (weights * best_cosines).sum(dim=1) / weights.sum(dim=1).clamp(min=1e-3)
        features = torch.cat([4 * centroid_cosines - 2, 4 * coverage - 2, combine_overlaps(text_overlap)], dim=1)

        comparisons = [
            word_states,
            embeddings * aligned / 2,
            (embeddings - aligned).abs(),
            3 * word_overlap,
            3 * best_cosines,
        ]
        compared = self.compare(torch.cat(comparisons, dim=-1)).relu() * mask[..., None]
        pooled = torch.cat(
            [compared.max(dim=1).values, compared.sum(dim=1) / mask.sum(1, keepdim=True).clamp(min=1)], dim=1
        )
        pooled = dropout(torch.cat([pooled, swap_texts(pooled)], dim=1), self.config.dropout, self.training)
        return torch.cat([self.combine(torch.cat([features, pooled], dim=1)).relu(), features], dim=1)
