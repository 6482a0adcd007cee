"""How a batch's tokens are arranged inside a backbone. All layouts give the same outputs.

B: batch, L: length, N: packed tokens. Outputs at padding are unspecified.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import create_causal_mask

from .cache_utils import is_cache_empty, is_paged_cache
from .configuration_utils import HeadsConfig, resolve_config_flag
from .kernels_linear import round_up_row_count
from .kernels_ops import compute_attention, compute_attention_weights, dropout, is_tracing
from .kernels_prefix_tree import PrefixTree, TreeAttention, TreeRecurrence, build_prefix_tree
from .modeling_utils import find_sequence_starts
from .recurrent_layers import LayerFunction, run_layer_in_order

type BatchLayout = PaddedLayout | PrefixTreeLayout

BUILT_IN_ATTENTION = (None, "sdpa", "eager")  # the values of `attn_implementation` that this package computes itself
BACKBONE_ARGUMENTS = ("inputs_embeds", "token_type_ids", "return_dict")  # not passed on to an attention function


def create_batch_layout(
    config: HeadsConfig,
    inputs: Tensor,  # (B, L) ids or (B, L, D) embeddings
    attention_mask: Tensor | None = None,  # (B, cached + L), or a 4D mask
    position_ids: Tensor | None = None,
    cache: Cache | None = None,
    prefix_group_size: int = 1,
    **kwargs: Any,  # the other arguments of the backbone's `forward`
) -> BatchLayout:
    """The fastest layout for a batch.

    Equal prefixes are computed once within each group of `prefix_group_size` consecutive rows. That is not the
    default, since those rows then share their dropout masks, and a hook cannot give them different embeddings.
    """
    if not config.is_recurrent and (config._attn_implementation not in BUILT_IN_ATTENTION or is_paged_cache(cache)):
        return _create_interface_layout(config, inputs, attention_mask, position_ids, cache, kwargs)
    is_eager, is_2d_mask = not is_tracing(), attention_mask is not None and attention_mask.ndim == 2
    has_history = is_eager and not is_cache_empty(cache)
    if has_history or inputs.ndim == 3 or kwargs.get("token_type_ids") is not None:
        prefix_group_size = 1  # equal ids do not imply equal states
    sequence_starts = find_sequence_starts(attention_mask, position_ids)
    token_mask = attention_mask[:, -inputs.shape[1] :].bool() if attention_mask is not None and is_2d_mask else None
    output_attentions = resolve_config_flag(config, "output_attentions", kwargs.get("output_attentions"))
    needs_weights = output_attentions or (config._attn_implementation == "eager" and not config.is_recurrent)
    output_hidden_states = resolve_config_flag(config, "output_hidden_states", kwargs.get("output_hidden_states"))

    can_use_tree = is_eager and (attention_mask is None or is_2d_mask)
    can_use_tree &= not (needs_weights or output_hidden_states)  # the returned tensors must be in the graph
    can_use_tree &= config.is_recurrent or (inputs.is_cpu and not has_history)
    if can_use_tree:
        token_mask = None if token_mask is None or token_mask.all() else token_mask
        if token_mask is not None or sequence_starts is not None or prefix_group_size > 1:
            tree = build_prefix_tree(inputs, token_mask, sequence_starts, position_ids, prefix_group_size)
            if tree is not None:
                return PrefixTreeLayout(tree, inputs.device, round_up=not config.is_recurrent)

    if config.is_recurrent:
        return PaddedLayout(inputs, token_mask=token_mask, sequence_starts=sequence_starts)
    if is_eager and token_mask is not None and not (has_history or needs_weights) and _is_right_padded(token_mask):
        attention_mask = None  # causal attention never reads right padding, and flash attention takes no mask
    causal_mask = _create_causal_mask(config, inputs, attention_mask, sequence_starts, cache)
    return PaddedLayout(inputs, causal_mask=causal_mask, output_attentions=needs_weights)


def _create_interface_layout(
    config: HeadsConfig, inputs: Tensor, mask: Any, position_ids: Tensor | None, cache: Any, kwargs: dict[str, Any]
) -> "InterfaceLayout":
    # transformers separates packed sequences only without a cache. An empty one that grows does not affect the mask.
    is_cache_needed = (
        is_paged_cache(cache) or is_tracing() or getattr(cache, "is_compileable", False) or not is_cache_empty(cache)
    )
    placeholder = torch.empty(*inputs.shape[:2], 1, device=inputs.device)  # for its shape and device
    causal_mask: Any = create_causal_mask(config, placeholder, mask, cache if is_cache_needed else None, position_ids)
    attention_kwargs = {name: value for name, value in kwargs.items() if name not in BACKBONE_ARGUMENTS}
    return InterfaceLayout(inputs, causal_mask, attention_kwargs=attention_kwargs | {"position_ids": position_ids})


def _is_right_padded(token_mask: Tensor) -> bool:
    return not (token_mask[:, 1:] > token_mask[:, :-1]).any()


def _create_causal_mask(
    config: HeadsConfig, inputs: Tensor, mask: Tensor | None, sequence_starts: Tensor | None, cache: Cache | None
) -> Tensor | None:
    """(B, 1, L, cached + L), or None for plain causal attention."""
    if mask is not None and mask.ndim == 4:
        return mask
    placeholder = torch.empty(*inputs.shape[:2], 1, device=inputs.device)  # for its shape and device
    is_single_sequence = sequence_starts is None
    causal_mask: Any = create_causal_mask(config, placeholder, mask, cache, allow_is_causal_skip=is_single_sequence)
    if causal_mask is not None and causal_mask.is_floating_point():
        causal_mask = causal_mask == 0
    if sequence_starts is None:
        return causal_mask
    # transformers separates packed sequences only when there is no cache.
    cached_length = 0 if cache is None else cache.get_seq_length()
    query_indices = torch.arange(inputs.shape[1], device=inputs.device) + cached_length
    first_keys = (sequence_starts * query_indices).cummax(dim=1).values  # (B, L)
    return causal_mask & (torch.arange(causal_mask.shape[-1], device=inputs.device) >= first_keys[:, None, :, None])


@dataclass
class PaddedLayout:
    """The padded input batch, unchanged: the reference implementation."""

    inputs: Tensor  # (B, L, ...)
    causal_mask: Tensor | None = None
    output_attentions: bool = False
    token_mask: Tensor | None = None  # (B, L), false at padding
    sequence_starts: Tensor | None = None  # (B, L), true where a packed row starts another sequence

    @property
    def node_ids(self) -> Tensor:
        """(B, L): each token's index in `pack_tokens(...).flatten(0, 1)`. Tokens with equal ids have equal states."""
        return torch.arange(self.inputs.shape[:2].numel(), device=self.inputs.device).view(self.inputs.shape[:2])

    def pack_tokens(self, padded: Tensor) -> Tensor:
        """From (B, L, ...) to the shape that the layers read."""
        return padded

    def unpack_tokens(self, packed: Tensor) -> Tensor:
        """Back to (B, L, ...)."""
        return packed

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, dropout_p: float, cache: Cache | None
    ) -> tuple[Tensor, Tensor | None]:
        """Causal attention, and its weights with `output_attentions`. Appends `key` and `value` to `cache`."""
        if cache is not None:
            key, value = cache.update(key, value, module.layer_idx)
        if not self.output_attentions:
            return compute_attention(query, key, value, self.causal_mask, dropout_p), None
        weights = dropout(compute_attention_weights(query, key, self.causal_mask), dropout_p, training=True)
        return weights @ value, weights

    def run_recurrent_layer(
        self, layer: LayerFunction, inputs: Tensor, state: Tensor, needs_final_state: bool
    ) -> tuple[Tensor, Tensor]:
        """`layer(inputs, state)`, skipping padding. The returned state is valid only with `needs_final_state`."""
        token_mask, sequence_starts, length = self.token_mask, self.sequence_starts, inputs.shape[1]
        if sequence_starts is not None:
            is_boundary = sequence_starts[:, 1:]
        elif token_mask is None:
            return layer(inputs, state)
        elif needs_final_state:
            is_boundary = token_mask.diff(dim=1)
        else:
            return run_layer_in_order(layer, inputs, state, token_mask), state
        # Within a segment no sequence starts and no row enters or leaves padding. A trace cannot read the masks.
        boundaries = range(1, length) if is_tracing() else (is_boundary.any(dim=0).nonzero()[:, 0] + 1).tolist()
        outputs = []
        for start, end in pairwise([0, *boundaries, length]):
            if sequence_starts is not None:
                state = state * ~sequence_starts[:, start, None]
            output, next_state = layer(inputs[:, start:end], state)
            state = next_state if token_mask is None else torch.where(token_mask[:, start, None], next_state, state)
            outputs.append(output)
        return torch.cat(outputs, dim=1), state


@dataclass
class InterfaceLayout(PaddedLayout):
    """The padded batch under a function of transformers' `AttentionInterface`, with a mask in its format."""

    attention_kwargs: dict[str, Any] = field(default_factory=dict)

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, dropout_p: float, cache: Cache | None
    ) -> tuple[Tensor, Tensor | None]:
        kwargs, mask = dict(self.attention_kwargs), self.causal_mask
        if cache is not None:  # a paged cache replaces some of `kwargs` with this layer's values
            key, value = cache.update(key, value, module.layer_idx, kwargs=kwargs)
        if isinstance(mask, Tensor) and mask.is_floating_point() and mask.dtype != query.dtype:
            mask = mask.float().clamp(min=torch.finfo(query.dtype).min).to(query.dtype)
        attend = module.get_attention_function()
        context, weights = attend(module, query, key, value, mask, dropout=dropout_p, scaling=module.scaling, **kwargs)
        return context.transpose(1, 2), weights


class PrefixTreeLayout:
    """One row of N tokens: padding is removed, and each shared prefix occurs once."""

    def __init__(self, tree: PrefixTree, device: torch.device, round_up: bool) -> None:
        """With `round_up`, the last token is repeated so that the linear layers see fewer distinct shapes."""
        node_count = len(tree.flat_indices)
        padding = 0, round_up_row_count(node_count) - node_count if round_up else 0
        self.tree, self.node_ids = tree, torch.from_numpy(tree.node_ids).to(device)
        self.flat_indices = torch.from_numpy(np.pad(tree.flat_indices, padding, mode="edge")).to(device)
        self.recurrences: dict[bool, TreeRecurrence] = {}  # by `needs_final_state`; every layer reuses them

    @cached_property
    def attention(self) -> TreeAttention:
        return TreeAttention(self.tree, len(self.flat_indices))

    def pack_tokens(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.flat_indices)[None]

    def unpack_tokens(self, packed: Tensor) -> Tensor:
        return packed.squeeze(0).index_select(0, self.node_ids.flatten()).unflatten(0, self.node_ids.shape)

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, dropout_p: float, cache: Cache | None
    ) -> tuple[Tensor, Tensor | None]:
        if cache is not None:
            keys, values = (self.unpack_tokens(states.transpose(1, 2)).transpose(1, 2) for states in (key, value))
            cache.update(keys, values, module.layer_idx)
        return self.attention(query, key, value, dropout_p), None

    def run_recurrent_layer(
        self, layer: LayerFunction, inputs: Tensor, state: Tensor, needs_final_state: bool
    ) -> tuple[Tensor, Tensor]:
        if needs_final_state not in self.recurrences:
            self.recurrences[needs_final_state] = TreeRecurrence(self.tree, needs_final_state, inputs.device)
        return self.recurrences[needs_final_state](layer, inputs, state)
