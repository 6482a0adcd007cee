"""A word-level language model as it is usually written: `nn.LSTM`, `nn.Linear` and `cross_entropy`."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ..worker import Timer

Window = tuple[Tensor, Tensor]  # inputs and targets, (length, batch)


class PlainLSTM(nn.Module):
    def __init__(self, directory: Path) -> None:
        """With the shape and the weights that our model saved."""
        super().__init__()
        config = json.loads((directory / "config.json").read_text(encoding="utf-8"))
        self.embedding = nn.Embedding(config["vocab_size"], config["embedding_size"])
        self.drop = nn.Dropout(config["dropout"])
        sizes = config["embedding_size"], config["hidden_size"], config["num_hidden_layers"]
        self.lstm = nn.LSTM(*sizes, dropout=config["dropout"])
        self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"])
        if config["tie_word_embeddings"]:
            self.lm_head.weight = self.embedding.weight
        weights = {
            re.sub(r"layers\.(\d)\.(\w+)_l0", r"lstm.\2_l\1", name.removeprefix("rnn.")): tensor
            for name, tensor in load_file(directory / "model.safetensors").items()
        }
        self.load_state_dict({"lm_head.weight": weights["embedding.weight"]} | weights)

    def forward(self, inputs: Tensor, targets: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        hidden, state = self.lstm(self.drop(self.embedding(inputs)), state)
        loss = F.cross_entropy(self.lm_head(self.drop(hidden)).flatten(0, 1), targets.flatten())
        return loss, tuple(part.detach() for part in state)


def update(timer: Timer, directory: Path, rounds: list[list[Window]], recipe: dict[str, Any], precision: str) -> None:
    """The first turn is the warm-up, and its first window is the check's."""
    model, state = PlainLSTM(directory).to(timer.device), None
    rounds = [[(inputs.to(timer.device), targets.to(timer.device)) for inputs, targets in turn] for turn in rounds]
    kind = torch.optim.SGD if recipe["optimizer"] == "sgd" else torch.optim.Adam
    optimizer = kind(model.parameters(), lr=recipe["learning_rate"], fused=precision == "bf16" or None)
    with torch.no_grad():
        timer.pause(loss=model.eval()(*rounds[0][0])[0].item())
    model.train()
    for number, windows in enumerate(rounds):
        for window in windows:
            with torch.autocast(timer.device, torch.bfloat16, enabled=precision == "bf16"):
                loss, state = model(*window, state)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), recipe["max_grad_norm"])
            optimizer.step()
            optimizer.zero_grad()
        (timer.lap if number else timer.pause)()
