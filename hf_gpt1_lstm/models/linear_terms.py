"""The linear models on n-grams whose scores a classifier adds to its logits. B: rows, C: classes."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_lstm import OVERLAP_COLUMN_COUNT
from .configuration_utils import HeadsConfig
from .ngrams import KIND_COUNT, Kind, NgramExtractor, Ngrams, select_rows, sum_rows
from .pair_matching import combine_overlaps, compute_overlap


class LinearTerm(nn.Module):
    """It is fitted apart from the network, so its weights are not parameters."""

    weight: Tensor  # (features, C)
    bias: Tensor

    def __init__(self, extractor: NgramExtractor, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.extractor = extractor
        self.register_buffer("weight", torch.zeros(feature_count, class_count))
        self.register_buffer("bias", torch.zeros(class_count))

    def append_classes(self, class_count: int) -> None:
        """Grow to `class_count` classes. A new one gets the mean score, so that the network decides on it."""
        new_count = class_count - len(self.bias)
        self.weight = torch.cat([self.weight, self.weight.mean(dim=1, keepdim=True).expand(-1, new_count)], dim=1)
        self.bias = torch.cat([self.bias, self.bias.mean().expand(new_count)])

    def reset_buffers(self) -> None:
        """A head for other labels starts without the term."""
        init.zeros_(self.weight)
        init.zeros_(self.bias)


class NgramClassifier(LinearTerm):
    """A linear model on a text's TF-IDF weights."""

    def __init__(self, extractor: NgramExtractor, class_count: int) -> None:
        super().__init__(extractor, len(extractor.keys), class_count)

    def forward(self, ngrams: Ngrams) -> Tensor:
        row_indices, indices, values = self.compute_tfidf(ngrams)
        return sum_rows(self.weight, indices, row_indices, ngrams.word_counts.shape[0], values).float() + self.bias

    def compute_tfidf(self, ngrams: Ngrams) -> tuple[Tensor, Tensor, Tensor]:
        """A sparse (B, table size) matrix of `(1 + log tf) · idf`, as row indices, column indices and values.

        The word n-grams of a row have unit length, as do its character n-grams.
        """
        extractor, table_size = self.extractor, self.weight.shape[0]
        indices, is_known = extractor.look_up_ngrams(ngrams)
        cells = select_rows(ngrams.text_indices, ngrams.word_indices) * table_size + indices
        cells, counts = select_rows(cells, is_known.nonzero().squeeze(1)).unique(return_counts=True)
        row_indices, indices = cells // table_size, cells % table_size
        values = (1 + counts.float().log()) * select_rows(extractor.idf, indices)
        groups = 2 * row_indices + (select_rows(extractor.keys, indices) % KIND_COUNT >= Kind.WORD.value)
        squared_norms = values.new_zeros(2 * ngrams.word_counts.shape[0]).scatter_add(0, groups, values.square())
        return row_indices, indices, values * select_rows(squared_norms.rsqrt(), groups)


class OverlapClassifier(LinearTerm):
    """A linear model on the fractions of n-grams that the two texts of a pair share."""

    def __init__(self, extractor: NgramExtractor, class_count: int, is_symmetric: bool) -> None:
        super().__init__(extractor, OVERLAP_COLUMN_COUNT, class_count)
        self.is_symmetric = is_symmetric

    def forward(self, ngrams: Ngrams) -> Tensor:
        # Not a matrix product, which autocast would round to 16 bits.
        return (self.compute_features(ngrams)[..., None] * self.weight).sum(dim=1) + self.bias

    def compute_features(self, ngrams: Ngrams) -> Tensor:
        """(B, OVERLAP_COLUMN_COUNT)."""
        idf = self.extractor.idf[self.extractor.look_up_ngrams(ngrams)[0]].float()
        flat_indices, mask = ngrams.pad_words()
        features = combine_overlaps(compute_overlap(ngrams, idf, flat_indices[ngrams.word_indices], mask)[1])
        return features[::2] + features[1::2] if self.is_symmetric else features[::2]


def build_linear_term(config: HeadsConfig, extractor: NgramExtractor) -> NgramClassifier | OverlapClassifier:
    class_count = len(config.id2label or ())
    if config.ngram_overlap:
        return OverlapClassifier(extractor, class_count, is_symmetric=config.task_format == "similarity")
    return NgramClassifier(extractor, class_count)
