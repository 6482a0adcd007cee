"""Our sides."""

import itertools
import math
import tempfile
from pathlib import Path
from typing import Any

import torch

import hf_gpt1_lstm
from hf_gpt1_lstm.batching.collators import Batch
from hf_gpt1_lstm.batching.micro_batches import GlobalBatch
from hf_gpt1_lstm.tasks.registry import load_task_model
from hf_gpt1_lstm.training.distributed import create_accelerator
from hf_gpt1_lstm.training.loop import TrainingStep
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import has_fast_bf16

from ..worker import Timer
from . import upstream


@torch.no_grad()
def _loss(model: Any, batch: Batch) -> float:
    return model.eval()(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss.item()


def update(
    timer: Timer, directory: Path, check: Batch, rounds: list[list[GlobalBatch]], settings: TrainingConfig
) -> None:
    """The updates of `train`. The first turn is the warm-up."""
    _, model, _ = load_task_model(directory, device=timer.device)
    loss, steps = _loss(model, check), itertools.count()
    with create_accelerator(settings) as accelerator:
        training_step = TrainingStep(model, settings, accelerator)
        timer.pause(loss=loss)
        for round_index, batches in enumerate(rounds):
            for batch in batches:
                losses = training_step(batch, next(steps), settings.learning_rate)
                if not (losses and all(map(math.isfinite, losses.values()))):
                    raise ArithmeticError("The loss is not finite, so the step was skipped.")
            (timer.lap if round_index else timer.pause)()


def trainer(timer: Timer, directory: Path, check: Batch, rows: list[dict[str, Any]], batch_size: int) -> None:
    """Our model under an upstream `Trainer` and collator."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Turns(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            timer.pause(loss=loss)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            (timer.lap if state.global_step > 1 else timer.pause)()

    _, model, tokenizer = load_task_model(directory, device=timer.device)
    loss = _loss(model, check)
    with tempfile.TemporaryDirectory() as out:
        arguments = TrainingArguments(
            out,
            per_device_train_batch_size=batch_size,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            bf16=has_fast_bf16(model.device),
            use_cpu=timer.device == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[Turns()]).train()


def generate(timer: Timer, directory: Path, precision: Any, prompts: list[list[int]], count: int, repeats: int) -> None:
    upstream.generate_with(
        timer, load_task_model(directory, device=timer.device, precision=precision)[1], prompts, count, repeats
    )


def score(timer: Timer, directory: Path, precision: Any, texts: list[str], repeats: int) -> None:
    _, model, tokenizer = load_task_model(directory, device=timer.device, precision=precision)
    timer.pause()
    if repeats > 1:  # a single run is long enough to need no warm-up
        hf_gpt1_lstm.score(model, tokenizer, texts)
        timer.pause()
    for _ in range(repeats):
        timer.lap(logprobs=[record.logprob for record in hf_gpt1_lstm.score(model, tokenizer, texts)])


def rescore(timer: Timer, directory: Path, precision: Any, rows: list[tuple], repeats: int, **options: Any) -> None:
    _, model, tokenizer = load_task_model(directory, device=timer.device, precision=precision)
    timer.pause()
    hf_gpt1_lstm.rescore_nbest(model, rows[: len(rows) // 8], tokenizer=tokenizer, **options)
    timer.pause()
    for _ in range(repeats):
        timer.lap(records=list(hf_gpt1_lstm.rescore_nbest(model, rows, tokenizer=tokenizer, **options)))


def train(timer: Timer, task: str, files: list[str], out: Path, settings: dict[str, Any]) -> None:
    """A whole run, with its tokenizing, validation and saving. `files` are for training, validation and any test."""
    timer.pause()
    run = hf_gpt1_lstm.train(task, files[0], out, files[1], overwrite=True, device=timer.device, **settings)
    timer.lap(valid=run.metrics, setting=f"{run.steps:,} updates")
    for test in files[2:]:
        timer.pause(test=hf_gpt1_lstm.evaluate(run.out, test, device=timer.device))


def translate(timer: Timer, directory: Path, sources: list[str], beams: int, repeats: int) -> None:
    _, model, tokenizer = load_task_model(directory, device=timer.device)

    def workload() -> list[dict[str, Any]]:
        return hf_gpt1_lstm.predict(model, sources, tokenizer=tokenizer, beams=beams)

    timer.pause()
    timer.pause(translations=[record["prediction"] for record in workload()])
    timer.repeat(workload, repeats)
