"""Training recurrent language models on Penn Treebank, against plain PyTorch."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..checks import check_equal_losses
from ..context import BenchmarkContext, count_matrix_weights
from ..harness import CheckError, Measurements, Row, Side
from ..sides import ours, plain_lstm

# Only what the plain model does: an exact softmax, and no other kind of dropout.
PLAIN = {"batch_size": 20, "sampled_softmax": 0, "dropout_ramp_epochs": 0, "weight_dropout": 0, "vocabulary": "word"}
PLAIN |= {"weight_decay": 0, "embedding_weight_decay": 0, "average_start": None, "min_count": 1}
EXAMPLES = {"num_hidden_layers": 2, "max_length": 35, "optimizer": "sgd", "learning_rate": 20, "max_grad_norm": 0.25}
TUTORIAL = {"num_hidden_layers": 1, "max_length": 30, "optimizer": "adamw", "learning_rate": 2e-3, "max_grad_norm": 0.5}
RECIPES: dict[str, dict[str, Any]] = {
    "2 × 200": EXAMPLES | {"embedding_size": 200, "hidden_size": 200, "dropout": 0.2},
    "2 × 650": EXAMPLES | {"embedding_size": 650, "hidden_size": 650, "dropout": 0.5},
    "1 × 1024": TUTORIAL | {"embedding_size": 128, "hidden_size": 1024, "dropout": 0, "tie_word_embeddings": False},
}
# What `pytorch/examples` has published for 2 × 200.
PUBLISHED_PERPLEXITY, PUBLISHED_EPOCHS = 87.17, 40


def _build_training_case(context: BenchmarkContext, shape: str, steps: int) -> tuple[Row, float]:
    """The row, and how many of its turns make an epoch."""
    recipe: dict[str, Any] = (
        PLAIN | RECIPES[shape] | ({"embedding_size": 16, "hidden_size": 16} if context.tiny else {})
    )
    components, settings, directory = context.prepare_training(
        "lm", "lstm", context.find_file("ptb/ptb.train.txt"), valid_share=1e-3, **recipe
    )
    steps = context.select_size(steps, 2)
    rounds = [
        [components.batch_sampler.get_batch(turn * steps + step) for step in range(steps)]
        for turn in range(3 * context.repeats + 1)
    ]
    batches = [[update.micro_batches[0] for update in turn] for turn in rounds]
    windows = [[(b["input_ids"].T.contiguous(), b["shift_labels"].T.contiguous()) for b in turn] for turn in batches]
    check = {name: batches[0][0][name] for name in ("input_ids", "shift_labels")}
    our_workload = partial(ours.update, directory=directory, check=check, rounds=rounds)
    plain_workload = partial(plain_lstm.update, directory=directory, rounds=windows, recipe=recipe)
    sides = []
    p: Any
    for p in dict.fromkeys(["fp32", context.fast_precision]):
        sides.append(Side(f"ours {p}", partial(our_workload, settings=replace(settings, precision=p)), p))
        sides.append(Side(f"PyTorch {p}", partial(plain_workload, precision=p), p, tuned=p == "bf16"))
    size, length = check["input_ids"].shape
    row = Row(
        f"updates of a {shape} LSTM on {size} × {length} tokens of Penn Treebank, with the exact softmax",
        sides,
        check_equal_losses,
        [("ours fp32", "PyTorch fp32", 2.5), ("ours bf16", "PyTorch bf16", 1.3)],
        (steps * size * length, "tokens/s"),
        [(6 * steps * size * length * sum(count_matrix_weights(components.model)), 0)],
    )
    return row, components.batch_sampler.steps_per_epoch / steps


def updates(context: BenchmarkContext, shape: str, steps: int) -> Row:
    return _build_training_case(context, shape, steps)[0]


def build_perplexity_case(context: BenchmarkContext) -> Row:
    sample, rounds_per_epoch = _build_training_case(context, "2 × 200", 40)
    files = [context.find_file(f"ptb/ptb.{part}.txt") for part in ("train", "valid", "test")]
    workload = partial(ours.train, task="lm", files=files, out=context.create_directory(), settings=context.ptb)
    peer = replace(sample.sides[1], name="pytorch/examples", scale=PUBLISHED_EPOCHS * rounds_per_epoch)

    def check(measurements: Measurements) -> dict[str, str]:
        valid, test = (measurements["ours"][part]["perplexity"] for part in ("valid", "test"))
        if not test <= PUBLISHED_PERPLEXITY:
            raise CheckError(f"our test perplexity is {test:.2f}, and {valid:.2f} in validation")
        return {"ours": f"test perplexity {test:.2f}", peer.name: f"published as {PUBLISHED_PERPLEXITY}"}

    return Row(
        f"time to a Penn Treebank test perplexity of {PUBLISHED_PERPLEXITY}. Ours is a whole `train lm` with "
        f"{context.format_flags(context.ptb)}. The peer's is an estimate: timed updates of its 2 × 200 recipe, "
        f"scaled to {PUBLISHED_EPOCHS} epochs without validation",
        [Side("ours", workload, context.fast_precision), peer],
        check,
        [("ours", peer.name, 10)],
    )
