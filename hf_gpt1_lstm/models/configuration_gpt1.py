"""GPT-1's config. The defaults are the released model's."""

from typing import Any

from huggingface_hub.dataclasses import strict

from .configuration_utils import HeadsConfig, require_choice, require_dropout, require_positive


@strict
class GPT1Config(HeadsConfig):
    """The fields of `OpenAIGPTConfig`, and those of `HeadsConfig`.

    Args:
        afn: the feed-forward activation. "gelu" is the tanh approximation, as in the released model.
        summary_first_dropout: dropout on the state that a task head reads.
    """

    model_type = "gpt1"
    attribute_map = {
        "max_position_embeddings": "n_positions",
        "hidden_size": "n_embd",
        "output_size": "n_embd",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "num_layers": "n_layer",
        "classifier_dropout": "summary_first_dropout",
    }

    vocab_size: int = 40478
    n_positions: int = 512
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    afn: str = "gelu"
    resid_pdrop: float | int = 0.1
    embd_pdrop: float | int = 0.1
    attn_pdrop: float | int = 0.1
    summary_first_dropout: float | int = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float | int = 0.02

    def validate_shape(self) -> None:
        require_positive(self, "vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
        require_positive(self, "initializer_range", "layer_norm_epsilon")
        require_dropout(self, "resid_pdrop", "embd_pdrop", "attn_pdrop", "summary_first_dropout")
        require_choice(self, "afn", ("gelu", "relu", "silu", "swish"))
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd is {self.n_embd}, but must be a multiple of n_head, {self.n_head}.")

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        fields, unused_kwargs = super().get_config_dict(*args, **kwargs)
        # An upstream checkpoint has the same architecture, so it loads without the warning about model_type.
        if fields.get("model_type") == "openai-gpt":
            fields["model_type"] = cls.model_type
        return fields, unused_kwargs
