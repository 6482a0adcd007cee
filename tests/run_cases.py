"""A tiny run of every task on rows of different lengths, and fast-starting child processes for them."""

import json
import multiprocessing
import os
import random
import socket
from pathlib import Path
from unittest import mock

import tiny
import tiny_images
from safetensors.torch import load_file

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.tasks.registry import TASKS

SIZES = {"gpt1": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}, "lstm": {"embedding_size": 8}}
SIZES["lstm"] |= {"hidden_size": 12}
# 21 rows in batches of 5 give two processes shards of 3 and 2 rows, and then of 1 and none.
COMMON = {"max_steps": 12, "batch_size": 5, "eval_steps": 3, "save_steps": 2, "average_start": 0.2}
COMMON |= {"learning_rate": 0.02, "device": "cpu", "precision": "fp32"}
CASES = {
    "lm": ("lm", "lstm", {"max_length": 3, "tokens_per_pass": 6, "sampled_softmax": 8, "num_hidden_layers": 2}),
    "lm-one-row": ("lm", "gru", {"max_length": 6, "batch_size": 1}),
    "lm-gpt1": ("lm", "gpt1", {"max_length": 8}),
    "classification": ("classification", "gpt1", {"tokens_per_pass": 12}),
    "classification-unused-parameters": ("classification", "lstm", {"lm_coef": 0, "tie_word_embeddings": False}),
    "entailment": ("entailment", "lstm", {}),
    "similarity": ("similarity", "gpt1", {}),
    "multiple-choice": ("multiple-choice", "gpt1", {}),
    "tagging": ("tagging", "lstm", {}),
    "translation": ("translation", "lstm", {"optimizer": "muon", "attention_size": 8}),
    "summarization": ("summarization", "gpt1", {}),
    "captioning": ("captioning", "backbone", {"embedding_size": 8, "hidden_size": 12, "attention_size": 8}),
}


def build_rows(task, count=21):
    rng, rows = random.Random(count), tiny.task_rows(task, count)

    def sample_words(max_count=5):
        return [f"w{rng.randrange(500)}" for _ in range(rng.randint(0, max_count))]

    if task == "lm":
        return [" ".join([row, *sample_words(12)]) for row in rows]
    for row in rows:
        if task == "tagging":
            row["tokens"] += (words := sample_words())
            row["tags"] += ["O"] * len(words)
        for field in sorted(row.keys() & {"text", "premise", "sentence1", "context", "source", "target"}):
            row[field] = " ".join([row[field], *sample_words()])
    return rows


def save_images(root):
    """Write the backbone and the data of the captioning case."""
    tiny_images.save_backbone(root / "backbone")
    tiny_images.save_table(root / "valid", 3, seed=1)
    table = tiny_images.save_table(root / "train", 8)
    lines = table.read_text().splitlines()
    table.write_text("\n".join(line + " Yes." * (index % 3) for index, line in enumerate(lines)))


def train_case(case, root, out, dropout=True, **overrides):
    task, model, settings = CASES[case]
    if task == "captioning":
        data, valid, model = root / "train/captions.csv", root / "valid/captions.csv", root / model
    else:
        data, valid, settings = build_rows(task), build_rows(task, 7), SIZES.get(model, SIZES["lstm"]) | settings
    if not dropout:  # the masks differ between processes
        types = TASKS[task].resolve_model_source(model).get_config_types()
        names = (name for name in types if "drop" in name or name == "rare_ngram_count")
        settings = settings | {name: 0 for name in names if types[name] is not bool}
    with mock.patch(
        "huggingface_hub.cached_assets_path", lambda *names: _make_directory(root / "features" / names[-1])
    ):
        return ours.train(task, data, out, valid, model, **COMMON | settings | overrides)


def _make_directory(directory):
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def load_weights(directory):
    return load_file(Path(directory) / "model.safetensors")


def read_log(directory):
    lines = (Path(directory) / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "seconds"} for line in lines]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_process(function, *arguments):
    """Run a function of `faults` in a fork of a process that has only imported it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["faults"])
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    with mock.patch.dict(os.environ, PYTHONPATH=paths, OMP_NUM_THREADS="1"):
        process = context.Process(target=function, args=arguments, daemon=True)
        process.start()
    return process


def wait_for_exit(process):
    process.join(300)  # the timeout applies only to a deadlock
    process.kill()
    return process.exitcode
