"""The caches: recurrent states, the attention decoder's, and a key-value layer that grows in place."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.generation import GenerationMode

from .kernels_ops import is_tracing

PREALLOCATED_POSITIONS = 64


class RecurrentCacheMixin:
    """Configures `generate` for a model whose `forward` creates a `RecurrentCache`."""

    # Assisted decoding rolls back rejected tokens, which a recurrent state cannot do.
    _supported_generation_modes = list(map(GenerationMode, ("greedy_search", "sample", "beam_search", "beam_sample")))

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("generate_batch needs a key-value cache, which a recurrent model lacks. Use generate.")


class RecurrentCache(Cache):
    """Each layer's state after the tokens read so far: (2, B, H) for an LSTM, and (1, B, H) for the other cells."""

    is_croppable = False
    is_compileable = False

    def __init__(self, states: list[Tensor] | None = None, length: int = 0) -> None:
        super().__init__(layers=[])
        self.states = states or []
        self.length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reset(self) -> None:
        self.states, self.length = [], 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.states = [state[:, indices] for state in self.states]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.states = [state.repeat_interleave(repeats, dim=1) for state in self.states]

    def detach(self) -> "RecurrentCache":
        """The same states without their autograd graph, for truncated backpropagation through time."""
        return RecurrentCache([state.detach() for state in self.states], self.length)


class DecoderCache(RecurrentCache):
    """Each layer's state, then the latest context; and the attention's keys, which depend only on the source."""

    keys: Tensor
    pointer_keys: Tensor | None = None

    def __init__(self, states: list[Tensor] | None = None, length: int = 0) -> None:
        super().__init__(states, length)
        self.pointer_state: dict[str, Tensor] = {}  # each (B, ...)

    def reset(self) -> None:
        super().reset()
        self.pointer_keys, self.pointer_state = None, {}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().batch_select_indices(beam_idx)  # a beam keeps its source, so the keys need no reordering
        self.pointer_state = {name: value[beam_idx] for name, value in self.pointer_state.items()}

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)
        self.keys = self.keys[indices]
        self.pointer_keys = None if self.pointer_keys is None else self.pointer_keys[indices]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.keys), device=self.keys.device).repeat_interleave(repeats))


class PreallocatedCacheLayer(DynamicLayer):
    """`keys` and `values` are views of a larger buffer. `DynamicLayer` copies both for each new token."""

    buffer: Tensor  # (2, B, H, capacity, head size)
    keys_view: Tensor | None = None  # differs from `keys` once the cache has been cropped or reordered

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() or is_tracing():  # both need the earlier tensors unchanged
            return super().update(key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        is_buffer_valid = start > 0 and self.keys is self.keys_view
        is_writable = is_buffer_valid and self.buffer.is_inference() == torch.is_inference_mode_enabled()
        if not is_writable or end > self.buffer.shape[3]:
            capacity = end + PREALLOCATED_POSITIONS
            self.buffer = key_states.new_empty(2, *key_states.shape[:2], capacity, key_states.shape[3])
            if start and self.keys is not None and self.values is not None:
                self.buffer[0, :, :, :start], self.buffer[1, :, :, :start] = self.keys, self.values
        self.buffer[0, :, :, start:end], self.buffer[1, :, :, start:end] = key_states, value_states
        self.keys, self.values = self.buffer[:, :, :, :end]
        self.keys_view = self.keys
        return self.keys, self.values


def resolve_cache[CacheType](cache: CacheType | None, kwargs: dict[str, Any]) -> CacheType | None:
    """`cache`, or its alias `past_key_values`, which is removed from `kwargs`."""
    past_key_values = kwargs.pop("past_key_values", None)
    return past_key_values if cache is None else cache


def should_use_cache(model: PreTrainedModel, use_cache: bool | None) -> bool:
    """In training mode and under `torch.export`, which cannot return one, a cache needs `use_cache=True`."""
    if use_cache is not None:
        return use_cache
    return model.config.use_cache and not (model.training or torch.compiler.is_exporting())


def is_paged_cache(cache: Any) -> bool:
    """The caches of continuous batching do not subclass `Cache`, and have no single sequence length."""
    return cache is not None and not isinstance(cache, Cache)


def is_cache_empty(cache: Cache | None) -> bool:
    if isinstance(cache, RecurrentCache):
        return not cache.states  # `length` is 0 in a cache that was built from saved states
    return cache is None or bool(cache.get_seq_length() == 0)


def enable_cache_preallocation(cache: Cache | None) -> None:
    """Give an empty `DynamicCache`, such as the one that `generate` creates, preallocated layers."""
    if not is_tracing() and type(cache) is DynamicCache and not cache.offloading and is_cache_empty(cache):
        cache.layers = [PreallocatedCacheLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
