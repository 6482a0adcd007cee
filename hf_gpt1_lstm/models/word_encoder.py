"""A bidirectional recurrent encoder of words, each of which is the sum of its n-grams (Bojanowski et al. 2017).

B: rows, L: tokens in a row, T: texts, W: words in a text, E: embedding size, D: `config.word_state_size`.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from .configuration_lstm import LSTMConfig
from .kernels_ops import dropout, is_tracing
from .kernels_recurrence import MIN_TOKENS_PER_STEP, compute_pooled_lstm, find_distinct_words, supports_pooled_lstm
from .modeling_utils import INIT_REMEDY
from .ngrams import NgramExtractor, Ngrams, select_rows, sum_rows
from .pair_matching import OVERLAP_FEATURE_COUNT, PairMatcher, compute_overlap
from .recurrent_layers import apply_weight_dropout, build_recurrent_layers, run_layer_in_order

TOKEN_ROLE_COUNT = 3


@dataclass
class Words:
    embeddings: Tensor  # (T, W, E), padded on the right
    mask: Tensor  # (T, W)
    ngrams: Ngrams
    flat_indices: Tensor  # of each word in `embeddings.flatten(0, 1)`
    overlap: tuple[Tensor, Tensor] | None  # of a pair: (T, W, features) by word, and (T, features) by text


@dataclass
class EncoderOutput(ModelOutput):
    last_hidden_state: Tensor | None = None  # (B, L, D): each token has the state of its word. D = 0 if pooled.
    pooler_output: Tensor | None = None  # (B, config.output_size), or (2B, ...) for both orders of a pair
    hidden_states: tuple[Tensor, ...] | None = None
    words: Words | None = None  # for adversarial training
    ngrams: Ngrams | None = None  # if pooled, for the linear term


class WordEncoder(nn.Module):
    def __init__(self, config: LSTMConfig) -> None:
        super().__init__()
        self.config = config
        self.extractor = NgramExtractor(config.vocab_size, config.ngram_count)
        self.embedding = nn.Embedding(config.ngram_count, config.embedding_size)
        input_sizes = [config.embedding_size] + [2 * config.hidden_size] * (config.num_hidden_layers - 1)
        self.forward_layers = build_recurrent_layers(config.cell, input_sizes, config.hidden_size)
        self.backward_layers = build_recurrent_layers(config.cell, input_sizes, config.hidden_size)
        self.role_embedding = nn.Embedding(TOKEN_ROLE_COUNT, 2 * config.word_state_size)
        if config.matches_pairs:
            self.overlap_projection = nn.Linear(OVERLAP_FEATURE_COUNT, config.embedding_size)
            self.matcher = PairMatcher(config)

    def forward(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, output_hidden_states: bool, pools_words: bool
    ) -> EncoderOutput:
        """With `pools_words` the output has a vector for each text, and otherwise for each token."""
        if input_ids is None:
            raise ValueError("config.bidirectional=True reads the spelling of input_ids, and takes no inputs_embeds.")
        if not (is_tracing() or self.extractor.spellings.any()):
            raise ValueError(
                f"config.bidirectional=True needs an n-gram table, which is built from data. {INIT_REMEDY}"
            )
        mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        uses_kernel = pools_words and not output_hidden_states and self.has_pooling_kernel()
        if uses_kernel and mask.sum() >= MIN_TOKENS_PER_STEP * mask.shape[1]:
            return self._pool_distinct_words(self.extractor(input_ids, mask))
        words = self.embed_words(input_ids, mask)
        word_states = self.encode_words(words)
        output = self._build_output(words, word_states, pools_words)
        if output_hidden_states:
            output.hidden_states = (self._expand_to_tokens(word_states, words),)
        return output

    def has_pooling_kernel(self) -> bool:
        """Whether `compute_pooled_lstm` gives this encoder's pooled output, in the current mode."""
        layers = *self.forward_layers, *self.backward_layers
        return len(layers) == 2 and not self.config.matches_pairs and all(map(supports_pooled_lstm, layers))

    def embed_words(self, input_ids: Tensor, attention_mask: Tensor) -> Words:
        config = self.config
        ngrams = self.extractor(input_ids, attention_mask, config.delimiter_token_id if config.matches_pairs else None)
        indices, is_used = self.extractor.look_up_ngrams(ngrams)
        flat_indices, mask = ngrams.pad_words()
        padded_indices = select_rows(flat_indices, ngrams.word_indices)
        overlap = None
        if config.matches_pairs:
            overlap = compute_overlap(ngrams, self.extractor.idf[indices].float(), padded_indices, mask)

        if self.training:  # a new word lacks its rare n-grams (Kiperwasser and Goldberg 2016)
            counts = self.extractor.get_text_counts(indices)
            probabilities = (1 - config.embedding_dropout) * counts / (counts + config.rare_ngram_count)
            is_used = is_used & (torch.rand_like(probabilities) < probabilities)
        embeddings = self._embed_ngrams(indices, is_used, padded_indices, mask.numel())
        embeddings = dropout(embeddings, config.dropout, self.training).unflatten(0, mask.shape)
        if self.training and not embeddings.requires_grad:
            embeddings.requires_grad_()
        return Words(embeddings, mask, ngrams, flat_indices, overlap)

    def _embed_ngrams(self, indices: Tensor, is_used: Tensor, word_indices: Tensor, word_count: int) -> Tensor:
        """(word_count, E). The other arguments have a value for each n-gram."""
        used = is_used.nonzero().squeeze(1)
        sums = sum_rows(self.embedding.weight, select_rows(indices, used), select_rows(word_indices, used), word_count)
        return F.layer_norm(sums, sums.shape[1:])

    def _pool_distinct_words(self, ngrams: Ngrams) -> EncoderOutput:
        indices, is_known = self.extractor.look_up_ngrams(ngrams)
        is_distinct, embedding_indices = find_distinct_words(ngrams, indices, len(self.extractor.keys))
        is_used = is_known & select_rows(is_distinct, ngrams.word_indices)
        word_indices = select_rows(embedding_indices, ngrams.word_indices)
        embeddings = self._embed_ngrams(indices, is_used, word_indices, int(is_distinct.sum()))
        layers = self.forward_layers[0], self.backward_layers[0]
        recurrent, embedded = compute_pooled_lstm(*layers, embeddings, embedding_indices, ngrams)
        return _build_pooled_output(_combine_maxima(recurrent, embedded / 2), ngrams)

    def encode_words(self, words: Words) -> Tensor:
        """(T, W, D)."""
        embeddings, mask = words.embeddings, words.mask
        states = embeddings
        if words.overlap is not None:
            states = states + self.overlap_projection(4 * words.overlap[0].to(states.dtype))
        for index, layers in enumerate(zip(self.forward_layers, self.backward_layers, strict=True)):
            forward, backward = (
                apply_weight_dropout(layer, self.config.weight_dropout * self.training) for layer in layers
            )
            states = dropout(states, self.config.dropout, self.training and index > 0)
            backward_states = run_layer_in_order(backward, states, None, mask, reverse=True)
            states = torch.cat([forward(states, None)[0], backward_states], dim=-1)
        # The embeddings bypass the recurrence, which learns slowly from a few rows. They are halved to its scale.
        return torch.cat([states.to(embeddings.dtype), embeddings / 2], dim=-1)

    def _build_output(self, words: Words, word_states: Tensor, pools_words: bool) -> EncoderOutput:
        if not pools_words:
            return EncoderOutput(self._expand_to_tokens(word_states, words), words=words if self.training else None)
        if words.overlap is None:
            pooled = self._pool_words(word_states, words.mask)
        else:
            pooled = self.matcher(words.embeddings, word_states, words.mask, *words.overlap)
            pooled = pooled if self.config.task_format == "similarity" else pooled[::2]
        return _build_pooled_output(pooled, words.ngrams, words)

    def _pool_words(self, word_states: Tensor, mask: Tensor) -> Tensor:
        """(T, D): each unit's maximum over the words, or zeros for an empty text."""
        states = word_states - 1e4 * (~mask[..., None]).to(word_states.dtype)  # `masked_fill` is several times slower
        # `amax` is several times faster, since it finds no indices, but its backward pass is slower.
        maxima = (states.max(dim=1).values if states.requires_grad else states.amax(dim=1)) * mask[:, :1]
        return _combine_maxima(*maxima.split([2 * self.config.hidden_size, self.config.embedding_size], dim=1))

    def _expand_to_tokens(self, word_states: Tensor, words: Words) -> Tensor:
        """(B, L, D). A word's later tokens get another affine map than its first, so that B-X can become I-X."""
        word_indices, roles = words.ngrams.token_word_indices, words.ngrams.token_roles
        flat_indices = F.pad(words.flat_indices, (0, 1))[word_indices]
        # A trailing space has no next word in its row.
        row_ends = words.ngrams.word_counts.view(roles.shape[0], -1).sum(dim=1).cumsum(dim=0)
        is_in_row = word_indices < row_ends[:, None]
        scale, shift = self.role_embedding(roles).chunk(2, dim=-1)
        return F.embedding(flat_indices, word_states.flatten(0, 1)) * is_in_row[..., None] * (1 + scale) + shift

    def encode_perturbed_words(self, output: Any, loss: Tensor) -> EncoderOutput:
        """Move each text's embeddings in the direction that raises `loss` most (Miyato et al. 2017)."""
        words = output.words
        (gradient,) = torch.autograd.grad(loss, words.embeddings, retain_graph=True)
        direction = F.normalize((gradient * words.mask[..., None]).flatten(1), eps=1e-30).view_as(gradient)
        norms = words.embeddings.detach().flatten(1).norm(dim=1)[:, None, None]
        perturbation = self.config.adversarial_epsilon * norms * direction
        words = replace(words, embeddings=words.embeddings + perturbation)
        return self._build_output(words, self.encode_words(words), pools_words=output.pooler_output is not None)


def _combine_maxima(recurrent: Tensor, embedded: Tensor) -> Tensor:
    # The mean of the embeddings' maxima grows with the text's length, and says nothing about its class.
    return torch.cat([recurrent, embedded - embedded.mean(dim=1, keepdim=True)], dim=1)


def _build_pooled_output(pooled: Tensor, ngrams: Ngrams, words: Words | None = None) -> EncoderOutput:
    return EncoderOutput(pooled.new_zeros(*ngrams.token_roles.shape, 0), pooled, words=words, ngrams=ngrams)
