"""The script that a launcher runs in each process: every case of `run_cases`, and then the command."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import run_cases

from hf_gpt1_lstm.cli.main import main
from hf_gpt1_lstm.tasks.base import RunConfig
from hf_gpt1_lstm.training.loop import TrainingStep


def train_and_count(case, root, out):
    """Run the case without Adam, which amplifies rounding errors. Return this process's counters and metrics."""
    work = {"rows": [], "validations": 0}
    step, prepare = TrainingStep.__call__, RunConfig.prepare

    def count_step(self, batch, *arguments):
        work["rows"].append(sum(len(inputs.get("labels", inputs.get("input_ids"))) for inputs in batch.micro_batches))
        return step(self, batch, *arguments)

    def count_validations(self, temporary_directory):
        components = prepare(self, temporary_directory)

        def validate():
            work["validations"] += 1
            return components.validate()

        return replace(components, validate=validate)

    settings = {"learning_rate": 0.005} if case == "translation" else {"optimizer": "sgd", "learning_rate": 0.2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingStep, "__call__", count_step)
        patch.setattr(RunConfig, "prepare", count_validations)
        run = run_cases.train_case(case, root, out, dropout=False, max_steps=6, eval_steps=6, save_steps=4, **settings)
    return work | {"metrics": run.metrics}


if __name__ == "__main__":
    root, rank = Path(sys.argv[1]), os.environ["RANK"]
    for stream, name in (sys.stdout, "stdout"), (sys.stderr, "stderr"):
        os.dup2(os.open(root / f"{name}-{rank}", os.O_WRONLY | os.O_CREAT), stream.fileno())
    work = {case: train_and_count(case, root, root / "two" / case) for case in run_cases.CASES}
    (root / f"work-{rank}").write_text(json.dumps(work))
    sys.argv[1:] = ["train", "lm", "--train", str(root / "text.txt"), "--out", str(root / "command"), "--json"]
    sys.argv += ["--set", "max_steps=2", "--set", "device=cpu", "--set", "tracker=tensorboard"]
    main()
