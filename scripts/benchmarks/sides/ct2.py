"""CTranslate2. It has no converter for GPT-1, but its post-norm decoder is the same model. Tokens are named by id."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..worker import Timer

TYPES = {"fp32": "float32", "int8": "int8"}


def convert(model: Any, precision: str, directory: Path) -> None:
    from ctranslate2.specs import TransformerDecoderModelSpec, common_spec

    # Copies, even of the tied table, since the converter quantizes in place.
    weights = {name.removeprefix("transformer."): value.numpy().copy() for name, value in model.state_dict().items()}
    config, activation = model.config, common_spec.Activation.GELUTanh
    spec = TransformerDecoderModelSpec.from_config(config.n_layer, config.n_head, pre_norm=False, activation=activation)
    spec.decoder.scale_embeddings = False
    spec.decoder.embeddings.weight = weights["tokens_embed.weight"]
    spec.decoder.projection.weight = weights["lm_head.weight"]
    spec.decoder.position_encodings.encodings = weights["positions_embed.weight"]
    for number, block in enumerate(spec.decoder.layer):
        linears = [*block.self_attention.linear, block.ffn.linear_0, block.ffn.linear_1]
        for linear, name in zip(linears, ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"), strict=True):
            linear.weight, linear.bias = weights[f"h.{number}.{name}.weight"].T, weights[f"h.{number}.{name}.bias"]
        for norm, name in ((block.self_attention.layer_norm, "ln_1"), (block.ffn.layer_norm, "ln_2")):
            norm.gamma, norm.beta = weights[f"h.{number}.{name}.weight"], weights[f"h.{number}.{name}.bias"]
    spec.register_vocabulary([str(token) for token in range(config.vocab_size)])
    spec.config.unk_token = spec.config.bos_token = spec.config.eos_token = "0"
    spec.validate()
    spec.optimize(TYPES[precision])
    spec.save(str(directory))


def _load_generator(directory: Path, device: str, workers: int) -> Any:
    """The cores are split among `workers`, each of which takes whole batches."""
    from ctranslate2 import Generator

    return Generator(str(directory), device, inter_threads=workers, intra_threads=_count_cores() // workers)


def _count_cores() -> int:
    return int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)


def generate(timer: Timer, directory: Path, prompts: list[list[int]], count: int, repeats: int) -> None:
    rows = [list(map(str, prompt)) for prompt in prompts]
    options = {"max_length": count, "end_token": [], "include_prompt_in_result": False, "length_penalty": 0}

    def build_workload(workers: int) -> Callable[..., Any]:
        generator = _load_generator(directory, timer.device, workers)
        return partial(generator.generate_batch, rows, max_batch_size=-(-len(rows) // workers), **options)

    timer.pause()
    workers = timer.select_fastest({1, min(_count_cores(), len(rows))}, build_workload)
    workload = build_workload(workers)
    results = workload(return_scores=True)
    tokens, logprobs = [result.sequences_ids[0] for result in results], [result.scores[0] for result in results]
    timer.pause(tokens=tokens, logprobs=logprobs, setting=f"inter_threads {workers}")
    timer.repeat(workload, repeats)


def score(timer: Timer, directory: Path, ids: list[list[int]], repeats: int) -> None:
    rows = [list(map(str, row)) for row in ids]

    def build_workload(setting: tuple[int, int]) -> Callable[..., Any]:
        generator = _load_generator(directory, timer.device, setting[0])
        return partial(generator.score_batch, rows, max_batch_size=setting[1])  # it sorts them by length

    timer.pause()
    settings = [(workers, size) for workers in {1, _count_cores()} for size in (8, 24)]
    setting = timer.select_fastest(settings, build_workload) if repeats > 1 else (1, 24)
    workload = build_workload(setting)
    timer.pause(setting=f"inter_threads {setting[0]}, batches of {setting[1]}")
    for _ in range(repeats):
        token_logprobs = [result.log_probs for result in workload()]
        timer.lap(logprobs=list(map(sum, token_logprobs)), token_logprobs=token_logprobs)
