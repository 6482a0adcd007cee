"""Joey NMT's recurrent model with Bahdanau attention. It reads our tokens, named by their ids, as words."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..worker import Timer

LEARNING_RATE = 2e-3


def _prepare(directory: Path, device: str, valid: str, beams: int) -> Any:
    """`directory` has train.*, the data `valid` and vocabulary.txt. The sizes give about our parameter count."""
    from joeynmt.config import parse_global_args
    from joeynmt.prediction import prepare

    language = {"level": "word", "voc_file": str(directory / "vocabulary.txt")}
    data = {"train": str(directory / "train"), "dev": str(directory / valid), "dataset_type": "plain"}
    rnn = {"type": "recurrent", "rnn_type": "lstm", "embeddings": {"embedding_dim": 256, "scale": True}, "dropout": 0.1}
    decoder = {"hidden_size": 256, "num_layers": 2, "attention": "bahdanau", "init_hidden": "bridge"}
    training = {
        "batch_size": 32,
        "optimizer": "adam",
        "learning_rate": LEARNING_RATE,
        "learning_rate_min": 0,
        "epochs": 10**6,
    }
    training |= {"normalization": "tokens", "clip_grad_norm": 1.0, "label_smoothing": 0.1, "validation_freq": 10**9}
    training |= {"scheduling": "exponential", "decrease_factor": 1.0}  # it must have one, but `train` sets the rate
    config = {
        "name": "benchmark",
        "model_dir": str(directory),
        "use_cuda": device == "cuda",
        "fp16": device == "cuda",  # it has no reduced precision on a CPU
        "data": data | {"src": language | {"lang": "de"}, "trg": language | {"lang": "en"}},
        "training": training,
        "testing": {"beam_size": beams, "beam_alpha": 1.0, "batch_size": 64, "max_output_length": 60},
        "model": {
            "tied_embeddings": True,
            "tied_softmax": True,
            "encoder": rnn | {"hidden_size": 320, "num_layers": 1, "bidirectional": True},
            "decoder": rnn | decoder | {"hidden_dropout": 0.1},
        },
    }
    arguments = parse_global_args(config)
    return arguments, *prepare(arguments, rank=0, mode="train")[:3]


def _translate(arguments: Any, model: Any, data: Any, batch_size: int) -> list[list[int]]:
    from joeynmt.prediction import predict

    options = arguments.test._replace(batch_size=batch_size)
    outputs = predict(model, data, arguments.device, arguments.n_gpu, args=options, autocast=arguments.autocast)[3]
    return [[int(token) for token in output if token.isdigit()] for output in outputs]


def train(timer: Timer, directory: Path, seconds: float) -> None:
    from joeynmt.training import TrainManager

    class Timed(TrainManager):
        def _train_step(self, batch: Any) -> Any:
            """Stop on time, with the rate brought down towards the end as ours is."""
            left = 1 - (time.perf_counter() - timer.started) / seconds
            self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * max(0, min(1, left / 0.3))
            self.stats.is_max_update = left <= 0
            return super()._train_step(batch)

    arguments, model, data, valid = _prepare(directory, timer.device, "val", beams=1)
    where = {
        "model_dir": directory,
        "device": arguments.device,
        "n_gpu": arguments.n_gpu,
        "autocast": arguments.autocast,
    }
    manager = Timed(0, model, **where, train_args=arguments.train, dev_args=arguments.test)
    timer.pause()
    manager.train_and_validate(data, valid)
    timer.lap(parameters=sum(p.numel() for p in model.parameters()), setting=f"{manager.stats.steps:,} updates")
    torch.save(model.state_dict(), directory / "weights.pt")
    timer.pause(tokens=_translate(arguments, model, valid, 64))


def translate(timer: Timer, directory: Path, beams: int, repeats: int) -> None:
    arguments, model, _, data = _prepare(directory, timer.device, "sample", beams)
    model.load_state_dict(torch.load(directory / "weights.pt", map_location=arguments.device))
    workload = partial(_translate, arguments, model, data)
    timer.pause()
    size = timer.select_fastest((32, 128), lambda size: partial(workload, size))
    timer.pause(setting=f"batches of {size}")
    for _ in range(repeats):
        timer.lap(tokens=workload(size))
