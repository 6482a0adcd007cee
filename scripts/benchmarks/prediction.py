"""Time a recurrent classifier's `predict`: on a file, against scikit-learn and its teacher, and as a command.

    OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1 python -m scripts.benchmarks.prediction MODEL TRAIN.csv TEST.csv

The sides alternate, and the clock is processor time, so that a busy machine affects them equally.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median

import pandas as pd
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import hf_gpt1_lstm
from hf_gpt1_lstm.loading.pretrained import get_data_format
from hf_gpt1_lstm.utils.devices import tune_allocator

from ..experiments.baselines import build_vectorizer

TEACHER_STRIDE = 10  # the teacher predicts every tenth row, and its time is multiplied by this

type Sides = dict[str, Callable[[], object]]


def measure_seconds(sides: Sides, repeats: int) -> dict[str, list[float]]:
    """The processor time of each turn, with that of child processes. The first turn is a warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + repeats):
        for name, run_side in sides.items():
            start = sum(os.times()[:4])
            run_side()
            seconds[name].append(sum(os.times()[:4]) - start)
    return {name: values[1:] for name, values in seconds.items()}


def print_comparison(seconds: dict[str, list[float]]) -> None:
    for name, values in seconds.items():
        ratio = median(values) / median(next(iter(seconds.values())))
        print(f"{name}: {median(values):.2f} s ({min(values):.2f} to {max(values):.2f}), {ratio:.2f}× the first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("--teacher", help="the model that MODEL was distilled from")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    tune_allocator()

    model = hf_gpt1_lstm.load_model(arguments.model, device="cpu")
    (text_column,), (label_column,) = (get_data_format(model.config)["columns"][name] for name in ("text", "label"))
    train, texts = pd.read_csv(arguments.train), pd.read_csv(arguments.test)[text_column].tolist()
    baseline = make_pipeline(build_vectorizer(), LinearSVC(C=0.5)).fit(train[text_column], train[label_column])
    sides: Sides = {
        "predict": partial(hf_gpt1_lstm.predict, model, arguments.test),
        "scikit-learn": lambda: baseline.predict(pd.read_csv(arguments.test)[text_column]),
    }
    if arguments.teacher:
        teacher = hf_gpt1_lstm.load_model(arguments.teacher, device="cpu")
        sides["teacher"] = partial(hf_gpt1_lstm.predict, teacher, texts[::TEACHER_STRIDE])
    seconds = measure_seconds(sides, arguments.repeats)
    if arguments.teacher:
        seconds["teacher"] = [TEACHER_STRIDE * value for value in seconds["teacher"]]
    print_comparison(seconds)

    run_command = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    command = [sys.executable, "-m", "hf_gpt1_lstm", "predict", arguments.model, f"--text={texts[0]}"]
    sides = {"import torch": partial(run_command, [sys.executable, "-c", "import torch"])}
    print_comparison(measure_seconds(sides | {"command": partial(run_command, command)}, arguments.repeats))


if __name__ == "__main__":
    main()
