import json
from pathlib import Path

import numpy as np
from ecosystem import STORED

from hf_gpt1_lstm import generate, inspect_model

MODEL = STORED / "lm-lstm"


def test_inspect_writes_the_arrays_of_inspect_model(run_command):
    expected = inspect_model(MODEL, "the soup")
    status, output = run_command("inspect", MODEL, "the soup", "--output", "arrays.npz", "--json")
    assert status == 0 and json.loads(output)["gates"]["forget_gate"] == expected.gates["forget_gate"].tolist()
    with np.load("arrays.npz") as arrays:
        assert arrays["tokens"].tolist() == ["<s>", "the", "soup"]
        np.testing.assert_array_equal(arrays["cell_state_1"], expected.gates["cell_state"][0])
        np.testing.assert_array_equal(arrays["word_hidden_states_0"], expected.word_hidden_states[0])


def test_inspect_prints_a_row_for_each_token_and_plots_a_range(run_command):
    status, output = run_command("inspect", MODEL, "the soup", "--plots=plots", "--plot-layer=0", "--plot-tokens=1:")
    assert status == 0 and [line.split()[1] for line in output.splitlines()] == ["token", "<s>", "the", "soup"]
    assert [path.name for path in Path("plots").iterdir()] == ["hidden_states_0.png"]
    assert "START:STOP" in run_command("inspect", MODEL, "the", "--plots=plots", "--plot-tokens=1-2")[0]


def test_inspect_keeps_an_existing_file(run_command):
    np.savez("arrays.npz", values=[1])
    assert "--overwrite" in run_command("inspect", MODEL, "the", "--output", "arrays.npz")[0]
    assert ".npz" in run_command("inspect", MODEL, "the", "--output", "reviews.csv", "--overwrite")[0]
    with np.load("arrays.npz") as arrays:
        assert list(arrays) == ["values"]


def test_generate_passes_its_sampling_options(run_command):
    options = {"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.5, "seed": 0}
    expected = generate(MODEL, "the", num_return_sequences=3, stop_strings=["\n", "was"], **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = "generate", MODEL, "the", *flags, "--samples=3", r"--stop=\n", "--stop=was"
    assert [json.loads(line)["text"] for line in run_command(*arguments, "--json")[1].splitlines()] == expected
    assert run_command(*arguments)[1] == "".join(f"--- {n} ---\n{text}\n" for n, text in enumerate(expected, 1))
