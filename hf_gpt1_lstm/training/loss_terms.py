"""Logging `L_task` and `L_lm` from transformers' `Trainer`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import default_compute_objective

LOSS_TERM_NAMES = ("task_loss", "lm_loss")


def log_loss_terms(trainer: Trainer) -> None:
    """Add `task_loss` and `lm_loss` to each log of the training loss, averaged over the same steps.

    Evaluation gains `eval_task_loss` and `eval_lm_loss`, which `metric_for_best_model` may name. The default
    objective of `hyperparameter_search` excludes them.
    """
    # First, so that the trackers and the progress bar receive the terms.
    trainer.callback_handler.callbacks.insert(0, _LossTermsCallback(trainer))
    # A callback is not told when an evaluation starts, or which prefix its metrics have.
    vars(trainer)["evaluation_loop"] = partial(_run_evaluation_loop, trainer, trainer.evaluation_loop)
    vars(trainer)["hyperparameter_search"] = partial(_run_hyperparameter_search, trainer.hyperparameter_search)


def _run_hyperparameter_search(
    search: Callable, hp_space: Any = None, compute_objective: Callable | None = None, *args: Any, **kwargs: Any
) -> Any:
    return search(hp_space, compute_objective or _compute_default_objective, *args, **kwargs)


def _compute_default_objective(metrics: dict[str, float]) -> float:
    """transformers sums every metric except `eval_loss`, which would include the terms."""
    prefixes = [key.removesuffix("loss") for key in metrics if key.endswith("_loss")]
    term_keys = {prefix + name for prefix in prefixes for name in LOSS_TERM_NAMES}
    return default_compute_objective({key: value for key, value in metrics.items() if key not in term_keys})


def _run_evaluation_loop(trainer: Any, evaluation_loop: Callable, *args: Any, **kwargs: Any) -> Any:
    totals: dict[str, Tensor] = {}

    def accumulate_terms(model: nn.Module, inputs: tuple, keyword_inputs: dict[str, Any], output: Any) -> None:
        """`Trainer` weights a batch's loss by its rows. They are counted in the inputs: a fused loss has no logits."""
        row_count = find_batch_size([inputs, keyword_inputs]) or 1
        for name in ("loss", *LOSS_TERM_NAMES):
            if (term := getattr(output, name, None)) is not None:
                totals[name] = row_count * term.detach().to(trainer.args.device) + totals.get(name, 0)

    with trainer.model.register_forward_hook(accumulate_terms, with_kwargs=True):
        result = evaluation_loop(*args, **kwargs)
    prefix = kwargs.get("metric_key_prefix", "eval")
    if (loss := result.metrics.get(f"{prefix}_loss")) is not None:
        sums = {name: trainer.accelerator.reduce(total, "sum").item() for name, total in totals.items()}
        # As fractions of `eval_loss`, the terms have its normalization over rows and processes.
        scale = loss / (sums.get("loss") or 1.0)
        result.metrics.update({f"{prefix}_{name}": scale * sums[name] for name in LOSS_TERM_NAMES if name in sums})
    return result


class _LossTermsCallback(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.hook: Any = None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self.hook is not None:  # left by an interrupted run
            self.hook.remove()
        self.hook = kwargs["model"].register_forward_hook(self._accumulate_terms)
        self.totals: dict[str, Tensor] = {}
        self.last_logged_step = state.global_step

    def _accumulate_terms(self, model: nn.Module, inputs: Any, output: Any) -> None:
        """Each micro-batch's terms are already normalized over the whole step, so they are summed."""
        for name in LOSS_TERM_NAMES if model.training else ():
            if (term := getattr(output, name, None)) is not None:
                self.totals[name] = term.detach() + self.totals.get(name, 0)

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self.hook is None or "loss" not in kwargs["logs"]:
            return
        reduction = "sum" if args.average_tokens_across_devices else "mean"
        step_count = state.global_step - self.last_logged_step
        for name, total in self.totals.items():
            mean = self.trainer.accelerator.reduce(total, reduction).item() / step_count
            kwargs["logs"][name] = state.log_history[-1][name] = mean
        self.totals, self.last_logged_step = {}, state.global_step

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.hook.remove()
        self.hook = None
