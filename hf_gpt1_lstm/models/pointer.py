"""A pointer-generator (See et al. 2017) that copies whole spans of the source.

At each step the model either generates a token or starts to copy a span, whose other tokens then follow for certain.
The output does not show which of the two happened, so the pointer carries the posterior from step to step:

    copied[j]     = P(the previous token was copied from position j | the tokens so far)
    continued[j]  = copied[j - 1] if j is inside a span, else 0
    [gate; start] = (1 - sum(continued)) · softmax(the generator's score; each span's score)
    P(token)      = gate · P_generator(token) + sum of (continued + start)[j] where source[j] = token

B: batch, S: source length, T: target length, E: the embeddings' width, M: the width of the encoder's states.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache_utils import DecoderCache
from .kernels_linear import Linear
from .source_spans import LITERAL, NO_SPAN, SHORT_LITERAL

MIN_PROBABILITY = 1e-30  # keeps logarithms and quotients finite
ESCAPE_PROBABILITY = 1e-6  # of leaving a span before its end, and of ending the output before a required literal


@dataclass
class Source:
    """The source's tokens and spans, each (B, S), as `label_spans` gives them."""

    ids: Tensor  # -1 for padding
    span_starts: Tensor
    span_types: Tensor

    @cached_property
    def is_inner(self) -> Tensor:
        """True for each token of a span but the first."""
        return self.span_starts != torch.arange(self.ids.shape[1], device=self.ids.device)

    @cached_property
    def is_first(self) -> Tensor:
        return (self.span_types != NO_SPAN) & ~self.is_inner

    @cached_property
    def is_last(self) -> Tensor:
        return (self.span_types != NO_SPAN) & ~F.pad(self.is_inner[:, 1:], (0, 1))

    @cached_property
    def is_literal(self) -> Tensor:
        return self.span_types == LITERAL

    @cached_property
    def is_visible(self) -> Tensor:
        """The positions that the encoder and the attention read. A literal takes one, whatever its length."""
        return (self.ids >= 0) & ~(self.is_literal & self.is_inner)

    def match_tokens(self, token_ids: Tensor) -> Tensor:
        """(B, T, S): whether each of `token_ids` (B, T) equals each source token that can be copied."""
        return (token_ids[:, :, None] == self.ids[:, None]) & (self.span_types != NO_SPAN)[:, None]


class Mixture(NamedTuple):
    gate: Tensor  # (B, T), the generator's weight
    copy_probabilities: Tensor  # (B, T, S)
    continued: Tensor  # (B, T, S), the part of `copy_probabilities` that continues a span
    lacks_literal: Tensor  # (B, T), whether a literal of the source is not yet in the output


def shift_right(values: Tensor) -> Tensor:
    """Each source position takes the value of the previous one."""
    return F.pad(values[..., :-1], (1, 0))


@torch.compiler.disable
def match_literals(source: Source, decoder_input_ids: Tensor, cache: DecoderCache) -> tuple[Tensor, Tensor]:
    """(B, T) each: whether a token completes a literal of the source, and whether it is strictly inside one."""
    matched, steps = cache.pointer_state.get("matched", torch.zeros_like(source.is_inner)), []
    for is_equal in (source.match_tokens(decoder_input_ids) & source.is_literal[:, None]).unbind(1):
        steps.append(matched := is_equal & (source.is_first | shift_right(matched)))
    cache.pointer_state["matched"], matches = matched, torch.stack(steps, dim=1)
    is_complete = (matches & source.is_last[:, None]).any(dim=2)
    return is_complete, (matches & source.is_inner[:, None]).any(dim=2) & ~is_complete


class Pointer(nn.Module):
    def __init__(self, state_size: int, memory_size: int, attention_size: int) -> None:
        super().__init__()
        self.query_proj = Linear(state_size, attention_size, bias=False)
        self.key_proj = Linear(memory_size, attention_size)
        # The generator's score, and the weights of a span's features: it is a literal, it follows the previous
        # output token in the source, and it has been copied.
        self.feature_proj = Linear(state_size, 4)

    @torch.compiler.disable  # the loop would be unrolled and compiled again for each target length
    def forward(
        self,
        hidden_states: Tensor,  # (B, T, E)
        attention_weights: Tensor,  # (B, T, S)
        decoder_input_ids: Tensor,  # (B, T)
        memory: Tensor,  # (B, S, M)
        source: Source,
        generated: Tensor,  # (B, T, S), the generator's probability of each source token
        end_probabilities: Tensor | None,  # (B, T), the generator's; if passed, each literal is copied exactly once
        cache: DecoderCache,
    ) -> Mixture:
        if cache.pointer_keys is None:
            cache.pointer_keys = self.key_proj(memory) * self.key_proj.out_features**-0.5
        matches = source.match_tokens(decoder_input_ids)
        gate_scores, literal_weights, follow_weights, coverage_weights = (
            self.feature_proj(hidden_states).float().split(1, 2)
        )
        starts = source.span_starts[:, None].expand_as(attention_weights)
        span_attention = torch.zeros_like(starts, dtype=torch.float).scatter_add(2, starts, attention_weights.float())
        scores = (span_attention + 1e-6).log() + self.query_proj(hidden_states) @ cache.pointer_keys.mT
        scores = scores + literal_weights * (source.span_types >= SHORT_LITERAL)[:, None]
        scores = (scores + follow_weights * shift_right(matches)).masked_fill(~source.is_first[:, None], -torch.inf)

        state, zeros, steps = cache.pointer_state, torch.zeros_like(scores[:, 0]), []
        copy, generate, coverage = (state.get(name, zeros) for name in ("copy", "generate", "coverage"))
        inputs = (tensor.unbind(1) for tensor in (matches, scores, gate_scores, coverage_weights, generated))
        for step, (is_match, span_scores, gate_score, coverage_weight, probabilities) in enumerate(
            zip(*inputs, strict=True)
        ):
            copied = copy * is_match
            total = copied.sum(dim=1, keepdim=True) + MIN_PROBABILITY
            continued = shift_right(copied / (total + generate)) * source.is_inner
            # Of several equal spans, the most probable one counts as copied.
            completed = (copied / total).detach() * source.is_last
            completed_start = source.span_starts.gather(1, completed.argmax(dim=1, keepdim=True))
            coverage = coverage.scatter_add(1, completed_start, completed.sum(dim=1, keepdim=True))
            span_scores = span_scores + coverage_weight * coverage
            if end_probabilities is not None:
                span_scores = span_scores.masked_fill(source.is_literal & (coverage > 0.5), -torch.inf)
            choices = torch.cat([gate_score, span_scores], dim=1).softmax(dim=1)
            choices = choices * (1 - continued.sum(dim=1, keepdim=True)).clamp(min=ESCAPE_PROBABILITY)
            gate, copy = choices[:, :1], choices[:, 1:] + continued
            generate, is_pending = gate * probabilities, source.is_literal & source.is_first & (coverage <= 0.5)
            if end_probabilities is not None:  # the end token's probability goes to the first literal that is missing
                copy = copy + gate * end_probabilities[:, step, None] * (is_pending & (is_pending.cumsum(dim=1) == 1))
            steps.append((gate[:, 0], copy, continued, is_pending.any(dim=1)))
        state |= {"copy": copy, "generate": generate, "coverage": coverage}
        return Mixture(*(torch.stack(values, dim=1) for values in zip(*steps, strict=True)))
