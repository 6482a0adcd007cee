"""GPT-1: Radford et al. (2018), "Improving Language Understanding by Generative Pre-Training".

Parameters keep the names and shapes of the released checkpoint. B: batch, L: length, D: width, H: heads.
The heads are in modeling_heads.py, and their losses in losses.py.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import can_return_tuple, logging

from .batch_layout import BatchLayout, create_batch_layout
from .cache_utils import enable_cache_preallocation, resolve_cache, should_use_cache
from .configuration_gpt1 import GPT1Config
from .configuration_utils import resolve_config_flag
from .kernels_linear import Conv1D, Linear
from .kernels_ops import GELU, dropout, is_tracing
from .modeling_heads import CausalLMHead, MultipleChoiceHead, SequenceClassificationHead, TokenClassificationHead
from .modeling_summarizer import SummarizerHead
from .modeling_utils import RemoteCodePreTrainedModel, validate_model_inputs

logger: Any = logging.get_logger(__name__)


class SelfAttention(nn.Module):
    """Masked multi-head self-attention: `softmax(Q Kᵀ / √d) V` in each head."""

    def __init__(self, config: GPT1Config, layer_index: int) -> None:
        super().__init__()
        # transformers' attention functions read these attributes, under these names.
        self.config, self.layer_idx, self.is_causal = config, layer_index, True
        self.scaling = (config.n_embd // config.n_head) ** -0.5
        self.c_attn = Conv1D(3 * config.n_embd, config.n_embd)
        self.c_proj = Conv1D(config.n_embd, config.n_embd)

    def forward(self, hidden_states: Tensor, layout: BatchLayout, cache: Cache | None) -> tuple[Tensor, Tensor | None]:
        projected = self.c_attn(hidden_states).unflatten(-1, (3, self.config.n_head, -1))  # (B, L, 3, H, D / H)
        query, key, value = (states.transpose(1, 2) for states in projected.unbind(2))  # (B, H, L, D / H)
        dropout_p = self.config.attn_pdrop if self.training else 0.0
        context, weights = layout.compute_attention(self, query, key, value, dropout_p, cache)
        return self.c_proj(context.transpose(1, 2).flatten(2)), weights

    def get_attention_function(self) -> Callable:
        """What `set_attn_implementation` selected, for `InterfaceLayout`. transformers looks for this call."""
        implementation = self.config._attn_implementation
        return ALL_ATTENTION_FUNCTIONS.get_interface(implementation, ALL_ATTENTION_FUNCTIONS["paged|eager"])


class FeedForward(nn.Module):
    def __init__(self, config: GPT1Config) -> None:
        super().__init__()
        self.c_fc = Conv1D(4 * config.n_embd, config.n_embd)
        # Not transformers' ACT2FN, which on a GPU may download a kernel from the Hub.
        self.act = {"gelu": GELU(), "relu": nn.ReLU()}.get(config.afn, nn.SiLU())
        self.c_proj = Conv1D(config.n_embd, 4 * config.n_embd)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.c_proj(self.act(self.c_fc(hidden_states)))


class Block(GradientCheckpointingLayer):
    """The layer norm comes after each residual sum; GPT-2 moved it before the branch."""

    def __init__(self, config: GPT1Config, layer_index: int) -> None:
        super().__init__()
        self.config = config
        self.attn = SelfAttention(config, layer_index)
        self.ln_1 = nn.LayerNorm(config.n_embd, eps=config.layer_norm_epsilon)
        self.mlp = FeedForward(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, eps=config.layer_norm_epsilon)

    def forward(self, hidden_states: Tensor, layout: BatchLayout, cache: Cache | None) -> tuple[Tensor, Tensor | None]:
        attention_output, weights = self.attn(hidden_states, layout, cache)
        hidden_states = self.ln_1(hidden_states + dropout(attention_output, self.config.resid_pdrop, self.training))
        mlp_output = self.mlp(hidden_states)
        return self.ln_2(hidden_states + dropout(mlp_output, self.config.resid_pdrop, self.training)), weights


class GPT1PreTrainedModel(RemoteCodePreTrainedModel):
    config: GPT1Config
    base_model_prefix = "transformer"
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _can_compile_fullgraph = True
    _no_split_modules = ["Block"]
    # The released checkpoint also stores each block's causal mask.
    _keys_to_ignore_on_load_unexpected = [r"\.attn\.bias$", r"position_ids$"]

    def build_backbone(self) -> nn.Module:
        return GPT1Model(self.config)

    def build_lm_head(self) -> nn.Linear:
        return Linear(self.config.n_embd, self.config.vocab_size, bias=False)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Conv1D):
            init.normal_(module.weight, std=self.config.initializer_range)
            init.zeros_(module.bias)


class GPT1Model(GPT1PreTrainedModel):
    """Equation 2 of the paper: `h0 = U·We + Wp`, then `hl = block(hl-1)`."""

    _input_embed_layer = "tokens_embed"

    def __init__(self, config: GPT1Config) -> None:
        super().__init__(config)
        self.tokens_embed = nn.Embedding(config.vocab_size, config.n_embd)
        self.positions_embed = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,  # (B, L)
        attention_mask: Tensor | None = None,  # (B, cached + L)
        token_type_ids: Tensor | None = None,  # (B, L), embedded as tokens, as in OpenAIGPTModel
        position_ids: Tensor | None = None,  # (B, L)
        inputs_embeds: Tensor | None = None,  # (B, L, D)
        cache: Cache | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        layout: BatchLayout | None = None,  # passed by a head, which also needs it
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        inputs, cache = validate_model_inputs(input_ids, inputs_embeds), resolve_cache(cache, kwargs)
        output_attentions = resolve_config_flag(self.config, "output_attentions", output_attentions)
        output_hidden_states = resolve_config_flag(self.config, "output_hidden_states", output_hidden_states)
        if cache is None and should_use_cache(self, use_cache):
            cache = DynamicCache(config=self.config)
        enable_cache_preallocation(cache)
        kwargs |= {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        kwargs["token_type_ids"] = token_type_ids
        layout = layout or create_batch_layout(self.config, inputs, attention_mask, position_ids, cache, **kwargs)

        embeddings = self.tokens_embed(input_ids) if inputs_embeds is None else inputs_embeds
        if token_type_ids is not None:
            embeddings = embeddings + self.tokens_embed(token_type_ids)
        position_ids = self._resolve_position_ids(inputs, attention_mask, position_ids, cache)
        hidden_states = layout.pack_tokens(embeddings + self.positions_embed(position_ids))
        hidden_states = dropout(hidden_states, self.config.embd_pdrop, self.training)

        all_hidden_states, attentions = [], []
        for block in self.h:
            if output_hidden_states:
                all_hidden_states.append(layout.unpack_tokens(hidden_states))
            hidden_states, weights = block(hidden_states, layout, cache=cache)
            attentions.append(weights)
        hidden_states = layout.unpack_tokens(hidden_states)
        return BaseModelOutputWithPast(
            last_hidden_state=hidden_states,
            cache=cache,
            hidden_states=(*all_hidden_states, hidden_states) if output_hidden_states else None,
            attentions=tuple(attentions) if output_attentions else None,
        )

    def _resolve_position_ids(
        self, inputs: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache: Cache | None
    ) -> Tensor:
        """By default positions do not count padding, so that it may be on either side."""
        length = inputs.shape[1]
        if position_ids is None and attention_mask is not None and attention_mask.ndim == 2:
            position_ids = (attention_mask.long().cumsum(dim=1) - 1).clamp(min=0)[:, -length:]
        elif position_ids is None:
            cached_length = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(length, device=inputs.device)[None] + cached_length
        if not is_tracing() and (token_count := int(position_ids.max()) + 1) > self.config.n_positions:
            raise ValueError(
                f"The sequence has {token_count} tokens, but config.n_positions allows {self.config.n_positions} "
                "positions. Truncate the input, or lower max_new_tokens."
            )
        return position_ids


class GPT1ForCausalLM(GPT1PreTrainedModel, CausalLMHead):
    """`P = softmax(hn·Weᵀ)`."""

    def _prepare_generated_length(self, *args: Any, **kwargs: Any) -> Any:
        """Limit `max_length` to `n_positions` instead of raising: a pipeline requests 256 tokens by default."""
        generation_config = super()._prepare_generated_length(*args, **kwargs)  # type: ignore[misc]
        if kwargs.get("input_ids_length", 0) < self.config.n_positions < generation_config.max_length:
            logger.warning_once(f"Generation stops at this model's {self.config.n_positions} positions.")
            generation_config.max_length = self.config.n_positions
        return generation_config


class GPT1ForSequenceClassification(GPT1PreTrainedModel, SequenceClassificationHead):
    """Classification, entailment and similarity."""


class GPT1ForMultipleChoice(GPT1PreTrainedModel, MultipleChoiceHead):
    """One score for each option."""


class GPT1ForTokenClassification(GPT1PreTrainedModel, TokenClassificationHead):
    """A tag for each token."""


class GPT1ForConditionalGeneration(GPT1PreTrainedModel, SummarizerHead):
    """A summarizer for `AutoModelForSeq2SeqLM`, with the weights of `GPT1ForCausalLM`."""
