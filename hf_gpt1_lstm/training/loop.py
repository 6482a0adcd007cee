"""The training loop that all tasks use, and its optimizer step. Accelerate owns the device, autocast and DDP."""

import math
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gpt1_lstm.batching.collators import Batch, move_to_device
from hf_gpt1_lstm.batching.micro_batches import GlobalBatch, Shard
from hf_gpt1_lstm.errors import TrainingError
from hf_gpt1_lstm.models.cache_utils import RecurrentCache
from hf_gpt1_lstm.tasks.base import Metrics
from hf_gpt1_lstm.training.checkpoints import CheckpointManager, TrainerState
from hf_gpt1_lstm.training.distributed import all_gather, run_on_main_process, translate_connection_errors
from hf_gpt1_lstm.training.early_stopping import EarlyStopping, compute_cooldown_factor
from hf_gpt1_lstm.training.ema import EMA_INTERVAL_STEPS, ExponentialMovingAverage
from hf_gpt1_lstm.training.optimization import Schedule, build_optimizers
from hf_gpt1_lstm.training.progress import ProgressReporter, describe_hardware, format_metrics, log_on_main_process
from hf_gpt1_lstm.training.signals import SignalHandler
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import release_free_memory
from hf_gpt1_lstm.utils.messages import format_argument

CHECKPOINT_INTERVAL_SECONDS = 180
LOSS_NAMES = ("loss", "task_loss", "lm_loss")


class TrainingLoop:
    """Runs in every process. All take the same branches, which depend only on the synchronized `state`."""

    def __init__(self, checkpoints: CheckpointManager, settings: TrainingConfig, accelerator: Accelerator) -> None:
        self.checkpoints, self.settings, self.accelerator = checkpoints, settings, accelerator
        self.components = checkpoints.components
        self.reporter = ProgressReporter(checkpoints.output_directory.log_path, accelerator)
        self.schedule = Schedule(settings, self.components.batch_sampler.steps_per_epoch)
        # Training metrics cannot select a checkpoint.
        self.keeps_last_weights = self.components.validates_on_training_data and settings.validation_version > 1
        # The calibrator measures the final model, so without a checkpoint to select, nothing else needs to.
        self.skips_metrics = self.keeps_last_weights and self.components.calibrate and not settings.eval_steps
        patience = settings.early_stopping_patience
        if self.keeps_last_weights or (patience == "auto" and not self.components.stops_early):
            patience = None
        metric_name, lower_is_better = self.components.metric_for_best_model, self.components.lower_is_better
        self.early_stopping = EarlyStopping(patience, metric_name, lower_is_better)
        # The weights are loaded first, in the main process: DDP broadcasts them when it wraps the model.
        self.state, tensors = run_on_main_process(checkpoints.load_latest)
        self.training_step = TrainingStep(self.components.model, settings, accelerator)
        if tensors is not None:
            self.training_step.load_state_dict(tensors)
        self.start_time, self.last_save_seconds = time.monotonic() - self.state.seconds, self.state.seconds
        self.should_stop = False

    def run(self) -> TrainerState:
        """Train from the latest checkpoint to the end. The best model is then the checkpoint `best-N`."""
        state = self.state
        hardware = describe_hardware(self.accelerator)
        log_on_main_process(f"Resuming from step {state.step}." if state.step else f"Training on {hardware}.")
        with self.reporter.start_reporting(state), self.training_step.signal_handler.defer_signals():
            self._save_snapshot()
            while not state.is_finished:
                if not state.owes_validation:
                    self._run_step()
                if state.owes_validation:
                    self._run_validation()
                if self.should_stop or self._is_checkpoint_due():
                    self._save_checkpoint()
                self._save_snapshot()
                if self.should_stop:
                    log_on_main_process(f"Stopped after step {state.step}. Repeat the command to resume.")
                    raise KeyboardInterrupt
        return state

    def _run_step(self) -> None:
        state, schedule = self.state, self.schedule
        # With `max_minutes`, the duration of the final validation is reserved.
        learning_rate = schedule.compute_learning_rate(state.step, state.seconds + state.validation_seconds)
        learning_rate *= compute_cooldown_factor(state)
        batch = self.components.batch_sampler.get_batch(state.step, self.training_step.shard)
        losses = self.training_step(batch, state.step, learning_rate)
        self._synchronize_state()
        if losses is None:
            return
        if not all(map(math.isfinite, losses.values())):
            raise self._build_divergence_error(f"loss or gradient ({format_metrics(losses)})", state.step + 1)

        state.step += 1
        progress = schedule.compute_progress(state.step, state.seconds + state.validation_seconds)
        progress = progress if compute_cooldown_factor(state) else 1.0
        state.progress = max(state.progress, progress)  # a faster validation must not decrease it
        interval = self.settings.eval_steps if self.keeps_last_weights else schedule.validation_interval
        state.owes_validation = state.progress == 1 or (interval is not None and state.step % interval == 0)
        self.reporter.log_step(state, learning_rate, losses)
        if state.owes_validation or state.step % EMA_INTERVAL_STEPS == 0:
            self.training_step.ema.update(state.progress)

    def _run_validation(self) -> None:
        state, start_seconds = self.state, self.state.seconds
        result = run_on_main_process(self._validate_and_save_best)
        self._synchronize_state()
        if result is not None:
            state.metrics, is_best = result
            state.owes_validation, state.validation_seconds = False, state.seconds - start_seconds
            epoch = state.step / self.schedule.steps_per_epoch
            if state.metrics:
                self.reporter.log_validation(state, epoch, is_best, self.components.validates_on_training_data)
            if message := self.early_stopping.update_state(state):
                log_on_main_process(message)

    def _validate_and_save_best(self) -> tuple[Metrics, bool] | None:
        """The metrics and whether they are the best, or None after a signal. The later model wins a tie."""
        components, step = self.components, self.state.step
        with self.training_step.ema.use_averages():
            self._require_finite_weights()
            components.model.eval()
            metrics = (
                {} if self.skips_metrics else self.training_step.signal_handler.run_cancellable(components.validate)
            )
            if metrics is None:
                return None
            if not all(map(math.isfinite, metrics.values())):
                raise self._build_divergence_error(f"validation metrics ({format_metrics(metrics)})", step)
            best_state, name = self.checkpoints.read_state("best"), components.metric_for_best_model
            best_state = None if self.keeps_last_weights else best_state
            difference = 0 if best_state is None else metrics[name] - best_state.metrics[name]
            if is_best := difference <= 0 if components.lower_is_better else difference >= 0:
                self.checkpoints.save_best(step, metrics)
        return metrics, is_best

    def _synchronize_state(self) -> None:
        """The processes' clocks differ, and a signal may reach only one process."""
        local_state = time.monotonic() - self.start_time, self.training_step.signal_handler.is_stop_requested
        seconds, stop_requests = zip(*all_gather(local_state), strict=True)
        self.state.seconds, self.should_stop = max(seconds), any(stop_requests)

    def _is_checkpoint_due(self) -> bool:
        if self.state.is_finished:
            return False
        if self._is_snapshot_due():  # so that no resumed run repeats a step whose snapshot exists
            return True
        if self.settings.save_steps:
            return self.state.step % self.settings.save_steps == 0
        return self.state.seconds - self.last_save_seconds > CHECKPOINT_INTERVAL_SECONDS

    def _is_snapshot_due(self) -> bool:
        """At step 0, at the last step, and at `snapshot_steps` in between."""
        interval, step = self.settings.snapshot_steps, self.state.step
        if interval is None:
            return False
        return self.state.is_finished or (
            step.bit_count() <= 1 if interval == "powers-of-two" else step % interval == 0
        )

    def _save_snapshot(self) -> None:
        if self._is_snapshot_due():
            run_on_main_process(lambda: self.checkpoints.save_snapshot(self.state.step))

    def _save_checkpoint(self) -> None:
        run_on_main_process(self._require_finite_weights)
        tensors = self.training_step.state_dict()
        run_on_main_process(lambda: self.checkpoints.save_latest(self.state, tensors))
        self.last_save_seconds = self.state.seconds
        release_free_memory()

    def _require_finite_weights(self) -> None:
        """A step with a finite loss can still overflow the weights, which must not replace a valid checkpoint."""
        if not all(parameter.detach().norm().isfinite() for parameter in self.components.model.parameters()):
            raise self._build_divergence_error("weights", self.state.step)

    def _build_divergence_error(self, quantity: str, step: int) -> TrainingError:
        path = self.checkpoints.find_latest("best") or self.checkpoints.find_latest("step")
        return TrainingError(
            f"Non-finite {quantity} at step {step}. "
            + (f"The last valid checkpoint is {path}. " if path else "No checkpoint was written. ")
            + f"Lower learning_rate={self.settings.learning_rate}, and restart with "
            + f"{format_argument('overwrite', True)} or another {format_argument('out')}."
        )


class TrainingStep:
    """One optimizer step over a batch's micro-batches, and the state that passes from one step to the next."""

    def __init__(self, model: PreTrainedModel, settings: TrainingConfig, accelerator: Accelerator) -> None:
        self.model, self.settings, self.accelerator = model, settings, accelerator
        self.shard = Shard(accelerator.process_index, accelerator.num_processes)
        if settings.activation_checkpointing:
            model.activation_checkpointing_enable()
        with translate_connection_errors():
            self.loss_module = accelerator.prepare(LossModule(model))
        self.parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # Not prepared: each prepared optimizer updates the loss scale, and optimizer="muon" has two optimizers.
        self.optimizers = build_optimizers(model, settings, accelerator.mixed_precision == "bf16")
        self.ema = ExponentialMovingAverage(self.parameters, settings.average_start)
        self.recurrent_state = RecurrentState()
        self.signal_handler = SignalHandler()

    def __call__(self, batch: GlobalBatch, step: int, learning_rate: float) -> Metrics | None:
        """The losses summed over all processes, or None if a signal interrupted one between two micro-batches.

        If the loss or the gradients are non-finite, `gradient_norm` is included and the weights are unchanged.
        """
        # A seed for each step gives a resumed run the same dropout masks, with no RNG state to save.
        torch.manual_seed((self.settings.seed * 1_000_003 + step + self.shard.process_index * 1_000_000_007) % 2**63)
        with translate_connection_errors():
            local_losses, recurrent_state = self._accumulate_gradients(batch)
        self.accelerator.unscale_gradients(list(self.optimizers.values()))
        norm = self.accelerator.clip_grad_norm_(self.parameters, self.settings.max_grad_norm or math.inf)
        *values, gradient_norm = torch.stack([*local_losses.values(), norm]).tolist()  # one device synchronization
        results = all_gather((dict(zip(local_losses, values, strict=True)), recurrent_state is None))

        losses = None
        if recurrent_state is not None and not any(is_interrupted for _, is_interrupted in results):
            # Process 0 has every loss term, since its shard is never empty.
            losses = {name: sum(terms.get(name, 0.0) for terms, _ in results) for name in results[0][0]}
            if not (math.isfinite(losses["loss"]) and self._apply_gradients(gradient_norm, learning_rate)):
                losses["gradient_norm"] = gradient_norm
            self.recurrent_state = recurrent_state
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()
        return losses

    def _accumulate_gradients(self, batch: GlobalBatch) -> tuple[dict[str, Tensor], RecurrentState | None]:
        """This shard's losses, and its final recurrent state or None if interrupted. DDP reduces exactly once."""
        self.loss_module.train()
        totals: dict[str, Tensor] = {}
        initial_caches, final_states = self.recurrent_state.split(batch) if batch.reuses_hidden_state else [], []
        for index, micro_batch in enumerate(batch.micro_batches):
            if index > 0 and self.signal_handler.is_stop_requested:
                self._run_micro_batch(None)
                return {}, None
            is_last = index == len(batch.micro_batches) - 1
            with nullcontext() if is_last else self.accelerator.no_sync(self.loss_module):
                cache_argument = {"cache": initial_caches[index]} if initial_caches else {}
                losses, states = self._run_micro_batch(micro_batch | cache_argument)
            final_states.append(states)
            totals = {name: totals.get(name, 0.0) + loss.detach() for name, loss in losses.items()}
        if not batch.micro_batches:
            self._run_micro_batch(None)
        return totals, RecurrentState.concatenate(final_states)

    def _run_micro_batch(self, inputs: Batch | None) -> tuple[dict[str, Tensor], list[Tensor]]:
        losses, cache = self.loss_module(None if inputs is None else move_to_device(inputs, self.accelerator.device))
        # The shards' losses are terms of one sum, but DDP averages their gradients.
        self.accelerator.backward(losses["loss"] * self.shard.num_processes)
        return losses, [] if cache is None else cache.detach().states

    def _apply_gradients(self, gradient_norm: float, learning_rate: float) -> bool:
        """False if the gradients are non-finite, unless a lower fp16 loss scale can fix that: the step is skipped."""
        scaler, is_finite = self.accelerator.scaler, math.isfinite(gradient_norm)
        if is_finite:
            for optimizer in self.optimizers.values():
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group["lr_scale"]
                optimizer.step()
        if scaler is not None:
            scaler.update()
        return is_finite or (scaler is not None and scaler.get_scale() >= 1)

    def state_dict(self) -> dict[str, Tensor]:
        """All that resuming needs except the weights, with keys `group.index.name`. All processes must call it."""
        groups = {name: optimizer.state_dict()["state"] for name, optimizer in self.optimizers.items()}
        groups["carried"] = {0: dict(enumerate(self.recurrent_state.gather().layers))}
        groups["average"] = {index: {"value": average} for index, average in enumerate(self.ema.averages)}
        if (scaler := self.accelerator.scaler) is not None:
            groups["scaler"] = {0: {name: torch.tensor(value) for name, value in scaler.state_dict().items()}}
        return {"average_progress": torch.tensor(self.ema.progress, dtype=torch.float64)} | {
            f"{group_name}.{index}.{name}": tensor.contiguous()
            for group_name, group in groups.items()
            for index, tensors in group.items()
            for name, tensor in tensors.items()
            if tensor is not None
        }

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self.ema.progress = state_dict.pop("average_progress").item()
        groups: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        for key, tensor in state_dict.items():
            group_name, index, name = key.split(".")
            groups[group_name][int(index)][name] = tensor.to(self.accelerator.device, copy=True)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(groups[name])})
        self.ema.averages = [tensors["value"] for _, tensors in sorted(groups["average"].items())]
        layers = groups["carried"][0]
        self.recurrent_state = RecurrentState([layers[str(index)][:, self.shard.rows] for index in range(len(layers))])
        if self.accelerator.scaler is not None and groups["scaler"]:  # the precision may change on resuming
            self.accelerator.scaler.load_state_dict({name: value.item() for name, value in groups["scaler"][0].items()})


class LossModule(nn.Module):
    """What Accelerate wraps in autocast, DDP and `torch.compile`. `model` stays unwrapped, and validates in fp32."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        # Used only for the zero loss. This also prevents DDP's warning that `find_unused_parameters` found none.
        self.dummy_parameter = nn.Parameter(torch.zeros(()))

    def forward(self, inputs: Batch | None) -> tuple[dict[str, Tensor], RecurrentCache | None]:
        """Only scalars and the cache are returned, so Accelerate's conversion to fp32 copies nothing."""
        if inputs is None:  # a zero loss, with which an empty or interrupted shard joins DDP's all-reduce
            return {"loss": self.dummy_parameter * 0}, None
        output = self.model(**inputs, return_logits=False)
        return {name: output[name] for name in LOSS_NAMES if name in output}, output.get("cache")


@dataclass(frozen=True)
class RecurrentState:
    """Stored by row, so that a resumed run may use other micro-batches and another number of processes."""

    layers: list[Tensor] = field(default_factory=list)  # each (2 or 1, B, H), as in `RecurrentCache`

    @staticmethod
    def concatenate(states: list[list[Tensor]]) -> RecurrentState:
        return RecurrentState([torch.cat(layer, dim=1) for layer in zip(*states, strict=True)])

    def split(self, batch: GlobalBatch) -> list[RecurrentCache]:
        """The initial cache of each micro-batch."""
        bounds = pairwise(accumulate((len(inputs["input_ids"]) for inputs in batch.micro_batches), initial=0))
        return [RecurrentCache([layer[:, start:end] for layer in self.layers], length=1) for start, end in bounds]

    def gather(self) -> RecurrentState:
        """The state of the global batch, from those of all shards. Empty shards have the highest indices."""
        shards = all_gather([layer.cpu() for layer in self.layers])
        global_state = RecurrentState.concatenate([layers for layers in shards if layers])  # reordered below
        for process_index, layers in enumerate(shards):
            for global_layer, layer in zip(global_state.layers, layers, strict=False):
                global_layer[:, Shard(process_index, len(shards)).rows] = layer
        return global_state
