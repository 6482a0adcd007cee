"""From next-token distributions to the surprisal and the entropy of tokens and words."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import TokenizersBackend

from hf_gpt1_lstm.inference.scores import Span, TokenProbability
from hf_gpt1_lstm.tokenization.words import WORD_DELIMITER, find_boundary_token_ids, group_tokens
from hf_gpt1_lstm.utils.markup import END_LABEL


class TokenPrediction(NamedTuple):
    """A token's log-probability, and a summary of the distribution that predicts it."""

    logprob: float
    entropy: float  # in bits
    boundary_logprob: float  # of all the tokens that begin another word or end the text
    top_tokens: tuple[TokenProbability, ...]


class DistributionSummarizer:
    """Reduces each distribution to a few numbers during the forward pass, so that no logits are kept."""

    def __init__(self, tokenizer: TokenizersBackend, top_k: int, word_boundary: bool) -> None:
        self.tokenizer, self.top_k = tokenizer, top_k
        self.has_leading_spaces = bool(boundary_ids := find_boundary_token_ids(tokenizer))
        self.boundary_ids = boundary_ids if word_boundary else frozenset()
        # As in a character vocabulary, where no token contains both a space and the start of a word.
        tokens = map(tokenizer.backend_tokenizer.id_to_token, self.boundary_ids - tokenizer.added_tokens_decoder.keys())
        self.skips_spaces = bool(self.boundary_ids) and all(str(token).isspace() for token in tokens)
        self._boundary_index = torch.tensor(list(self.boundary_ids), dtype=torch.long)
        self._get_token_text = cache(self._decode_token)

    def __call__(self, logprobs: Tensor) -> Tensor:
        """From (N, vocab_size) to (N, 2 + 2 * top_k): entropy, boundary, and the top probabilities and their ids."""
        probabilities, vocab_size = logprobs.exp(), logprobs.shape[1]
        index = self._boundary_index[self._boundary_index < vocab_size].to(logprobs.device)
        boundary = probabilities @ logprobs.new_zeros(vocab_size).index_fill_(0, index, 1)
        top_probabilities, top_ids = probabilities.topk(min(self.top_k, vocab_size))
        # A token of probability 0 gives 0 * -inf, which is NaN.
        entropy = probabilities.mul_(logprobs).nansum(dim=1).abs() / math.log(2)
        boundary_logprob = boundary.clamp(torch.finfo(boundary.dtype).tiny, 1).log()
        return torch.column_stack([entropy, boundary_logprob, top_probabilities, top_ids.float()])

    def parse_predictions(self, values: np.ndarray) -> list[TokenPrediction]:
        """Each row of `values` is a token's log-probability, and then the result of `__call__`."""
        predictions = []
        for logprob, entropy, boundary_logprob, *top in values.tolist():
            texts = map(self._get_token_text, map(int, top[len(top) // 2 :]))
            top_tokens = tuple(map(TokenProbability, texts, top[: len(top) // 2], strict=True))
            predictions.append(TokenPrediction(logprob, entropy, boundary_logprob, top_tokens))
        return predictions

    def _decode_token(self, token_id: int) -> str:
        if token_id == self.tokenizer.eos_token_id:
            return END_LABEL
        text = self.tokenizer.backend_tokenizer.decode([token_id], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # some bytes of a character, which only the vocabulary's entry names
            return str(self.tokenizer.backend_tokenizer.id_to_token(token_id))
        return text if self.has_leading_spaces else text.strip()


def assign_word_boundaries(
    predictions: Sequence[TokenPrediction], is_boundary: Sequence[bool], preceding_characters: Sequence[str]
) -> list[float]:
    """The tokens' log-probabilities, with that of each word boundary moved to the word that it ends.

    Where a token carries the space before it, P(" cat") also counts "cats" and "catalog", and P(" sat") includes the
    probability that "cat" has ended. Pimentel and Meister (2024) and Oh and Schuler (2024) correct both:

        P(word | context) = P(its tokens | context) * P(boundary | context, word) / P(boundary | context)

    `preceding_characters` has the last character before each token, or "" at the start of the text.
    """
    logprobs = [prediction.logprob for prediction in predictions]
    for index, (prediction, character) in enumerate(zip(predictions, preceding_characters, strict=True)):
        if is_boundary[index] and character and not WORD_DELIMITER.match(character):
            logprobs[index] = min(logprobs[index] - prediction.boundary_logprob, 0.0)
            if index:  # otherwise the word is in the context
                logprobs[index - 1] += prediction.boundary_logprob
    return logprobs


def find_first_token(tokens: Sequence[Span], skips_spaces: bool) -> Span:
    """The token whose distribution describes a word or a region.

    Where a space is always a token of its own, its distribution says only whether the previous word has ended.
    """
    return next((token for token in tokens if skips_spaces and token.text.strip()), tokens[0])


def join_words(text: str, tokens: Sequence[Span], logprobs: Sequence[float], skips_spaces: bool) -> list[Span]:
    """Merge `tokens` into words. `logprobs` has each token's contribution to its word."""
    words = []
    for indices in group_tokens(text, [(token.start, token.end) for token in tokens]):
        first = find_first_token([tokens[index] for index in indices], skips_spaces)
        covered_text = text[first.start : tokens[indices[-1]].end]
        word = covered_text.strip() or covered_text
        start, logprob = first.start + covered_text.index(word), math.fsum(logprobs[index] for index in indices)
        is_unknown = any(tokens[index].unknown for index in indices)
        words.append(Span(word, start, start + len(word), logprob, is_unknown, first.entropy, first.top_tokens))
    return words
