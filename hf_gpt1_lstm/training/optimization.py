"""The optimizers and the learning rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.models.configuration_gpt1 import GPT1Config
from hf_gpt1_lstm.models.kernels_linear import linear
from hf_gpt1_lstm.training_config import TrainingConfig

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5


def orthogonalize(matrix: Tensor) -> Tensor:
    """Approximate `U Vᵀ`, where `matrix = U S Vᵀ`: each Newton-Schulz iteration moves singular values toward 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = (x / x.norm().clamp(min=1e-12)).contiguous()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = linear(x, x)
        factor = linear(gram, gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal().add_(a)
        x = linear(factor, x.T)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the RMS of AdamW's (Liu et al. 2025), so both use the same learning rate."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": lr})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - MUON_MOMENTUM)
                update = orthogonalize(weight.grad.lerp(state["momentum"], MUON_MOMENTUM).to(self.dtype))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-0.2 * group["lr"] * max(weight.shape) ** 0.5)


def freeze_lower_layers(model: Any, trainable_blocks: int) -> None:
    """Freeze the backbone below its top `trainable_blocks` blocks, so that the backward pass ends there."""
    if not isinstance(model.config, GPT1Config):
        raise InputError(f"trainable_blocks is for GPT-1, but the model is {model.config.model_type}. Omit it.")
    model.base_model.requires_grad_(False)
    model.base_model.h[-trainable_blocks:].requires_grad_()


def build_optimizers(
    model: PreTrainedModel, settings: TrainingConfig, uses_bf16: bool
) -> dict[str, torch.optim.Optimizer]:
    """Weight decay applies to matrices, not to biases or layer norms. The keys are stored in checkpoints."""
    decays = {p: settings.weight_decay if p.ndim > 1 else 0.0 for p in model.parameters() if p.requires_grad}
    output_layer = model.get_output_embeddings()
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding) or m is output_layer}
    if settings.lora_rank:
        decays |= {p: 0.0 for p in decays if p in embeddings}  # decay would shrink the frozen rows
    elif settings.embedding_weight_decay is not None:
        decays[model.get_input_embeddings().get_parameter("weight")] = settings.embedding_weight_decay

    # A model may scale the learning rate of some parameters, such as those of a pretrained backbone.
    scales: dict[Tensor, float] = getattr(model, "get_learning_rate_scales", dict)()

    def build_groups(parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        groups = defaultdict(list)
        for parameter in parameters:
            groups[decays[parameter], scales.get(parameter, 1.0)].append(parameter)
        return [{"params": group, "weight_decay": decay, "lr_scale": scale} for (decay, scale), group in groups.items()]

    lr = settings.learning_rate
    if settings.optimizer == "sgd":
        return {"optimizer": torch.optim.SGD(build_groups(list(decays)), lr=lr, fused=True)}
    optimizers: dict[str, torch.optim.Optimizer] = {}
    if settings.optimizer == "muon":
        # Muon updates the hidden matrices; AdamW the embeddings, the output layer and all other parameters.
        matrices = [p for p in decays if p.ndim == 2 and min(p.shape) > 1 and p not in embeddings]
        optimizers["muon"] = Muon(build_groups(matrices), lr, torch.bfloat16 if uses_bf16 else torch.float32)
        for parameter in matrices:
            del decays[parameter]
    betas = settings.adam_beta1, settings.adam_beta2
    if decays:  # under LoRA, Muon may have every trainable parameter
        optimizers["optimizer"] = torch.optim.AdamW(build_groups(list(decays)), lr=lr, betas=betas, fused=True)
    return optimizers


class Schedule:
    """A function of progress from 0 to 1, so that one schedule serves a limit in steps or in minutes."""

    def __init__(self, settings: TrainingConfig, steps_per_epoch: int) -> None:
        self.settings, self.steps_per_epoch = settings, steps_per_epoch
        epoch_limit = settings.epochs and max(math.ceil(settings.epochs * steps_per_epoch), settings.min_steps or 0)
        self.total_steps = min(filter(None, (settings.max_steps, epoch_limit)), default=None)
        # By default one epoch, or several on tiny data, where validation would otherwise dominate the run.
        min_interval = min(self.total_steps / 20, 100) if self.total_steps else 100
        self.validation_interval = settings.eval_steps or steps_per_epoch * math.ceil(min_interval / steps_per_epoch)

    def compute_progress(self, steps: float, seconds: float) -> float:
        step_progress = steps / self.total_steps if self.total_steps else 0.0
        time_progress = seconds / (60 * self.settings.max_minutes) if self.settings.max_minutes else 0.0
        return min(max(step_progress, time_progress), 1.0)

    def compute_learning_rate(self, step: int, seconds: float) -> float:
        """For the zero-based `step`: linear warmup, the peak until `decay_start`, then decay."""
        settings = self.settings
        warmup_factor = 1.0
        if settings.warmup_steps:
            warmup_factor = (step + 1) / settings.warmup_steps
        elif settings.warmup_share:
            warmup_factor = self.compute_progress(step + 1, seconds) / settings.warmup_share
        progress = self.compute_progress(step, seconds)
        decay_progress = max(progress - settings.decay_start, 0.0) / (1 - settings.decay_start)
        final_ratio = settings.final_rate_ratio
        decay_factor = {
            "constant": 1.0,
            "linear": final_ratio + (1 - final_ratio) * (1 - decay_progress),
            "cosine": final_ratio + (1 - final_ratio) * (1 + math.cos(math.pi * decay_progress)) / 2,
            "exponential": final_ratio**decay_progress,
        }[settings.schedule]
        return settings.learning_rate * min(warmup_factor, 1.0) * decay_factor
