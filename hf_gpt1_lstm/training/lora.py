"""LoRA (Hu et al. 2021), with PEFT: a frozen matrix `W` acts as `W + (alpha / rank)·B·A`, and A and B train."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hf_gpt1_lstm.errors import InputError, import_extra
from hf_gpt1_lstm.loading.model_source import ModelSource
from hf_gpt1_lstm.models.configuration_utils import HeadsConfig
from hf_gpt1_lstm.models.peft_utils import get_lora_targets, list_head_modules
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.messages import format_argument

ADAPTER_NAME = "default"
# B starts at zero, so adapters need a higher learning rate than the 6.25e-5 of full fine-tuning.
GPT1_LEARNING_RATE = 5e-4


def get_lora_defaults(model_source: ModelSource) -> dict[str, Any]:
    """LoRA's overrides of the task's defaults. Raise `InputError`, before any data is read, if LoRA cannot apply."""
    if not isinstance(model_source.pretrained_config, HeadsConfig):
        raise InputError(
            f"lora_rank needs a pretrained GPT-1 or recurrent language model, but this task uses "
            f"{model_source.name}. Pass one with {format_argument('model')}, or omit lora_rank."
        )
    import_extra("peft", "lora", "lora_rank")
    return {} if model_source.is_recurrent else {"learning_rate": GPT1_LEARNING_RATE}


class LoraAdapters:
    """Adds adapters to `model`, and freezes all other parameters except the task head and new tokens' embeddings."""

    def __init__(self, model: Any, settings: TrainingConfig, pretrained_vocab_size: int) -> None:
        peft = import_extra("peft", "lora", "lora_rank")
        self.base_weights: dict[str, Tensor] = model.state_dict(keep_vars=True)  # with the original names
        rnn_layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.RNNBase)}
        head_modules, targets = list_head_modules(model), get_lora_targets(model, "weight_ih")
        # `inference_mode` leaves the head unwrapped, and every parameter frozen.
        config = peft.LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, inference_mode=True, **targets)
        peft.inject_adapter_in_model(config, model, ADAPTER_NAME)

        self.merges: dict[Tensor, _MergedWeight] = {}
        for name, layer in [*model.named_modules()]:
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                matrix = layer.get_param() if name in rnn_layers else layer.get_base_layer().weight
                self.merges[matrix] = _MergedWeight(layer)
                if name in rnn_layers:
                    # PEFT's wrapper would merge at every call, and hide the layer from weight dropout.
                    parametrize.register_parametrization(rnn_layers[name], "weight_ih_l0", self.merges[matrix])
                    model.set_submodule(name, rnn_layers[name])
        self.factors = [factor.requires_grad_() for merge in self.merges.values() for factor in merge.parameters()]

        for name in head_modules:
            model.get_submodule(name).requires_grad_()
        if model.lm_head is None:  # a bidirectional encoder has no token embeddings
            return
        embeddings = {model.get_input_embeddings().weight, model.lm_head.weight}
        if settings.extend_vocabulary and model.lm_head.bias is not None:
            embeddings.add(model.lm_head.bias)
        for embedding in embeddings:
            if len(embedding) > pretrained_vocab_size:
                hook = partial(_zero_row_gradients, pretrained_vocab_size)
                embedding.requires_grad_().register_post_accumulate_grad_hook(hook)

    @torch.no_grad()
    def compute_merged_weights(self) -> dict[str, Tensor]:
        """The weights of an equivalent model without adapters."""
        return {name: self.merges[w](w) if w in self.merges else w for name, w in self.base_weights.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return {f"lora.{index}.factor": factor.detach() for index, factor in enumerate(self.factors)}

    @torch.no_grad()
    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """`tensors` has the keys of both `base_weights` and `state_dict`."""
        for name, tensor in (self.base_weights | self.state_dict()).items():
            tensor.copy_(tensors[name])


class _MergedWeight(nn.Module):
    """Maps `W` to `W + (alpha / rank)·B·A`. PEFT's merge is in place, and undoing it introduces rounding errors."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.a, self.b = layer.lora_A[ADAPTER_NAME].weight, layer.lora_B[ADAPTER_NAME].weight
        self.scale, self.is_transposed = layer.scaling[ADAPTER_NAME], layer.fan_in_fan_out

    def forward(self, matrix: Tensor) -> Tensor:
        delta = self.scale * (self.b @ self.a)
        return matrix + (delta.T if self.is_transposed else delta)


def _zero_row_gradients(row_count: int, embedding: Any) -> None:
    """Unlike PEFT's trainable tokens, this leaves the output layer unwrapped, so the fused loss still applies."""
    embedding.grad[:row_count] = 0
