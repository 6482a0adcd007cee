"""The options of `accelerate launch`, which arrive as environment variables, and mixed precision."""

import json
from contextlib import contextmanager

import pytest
import run_cases
import tiny
import torch
from accelerate import Accelerator
from run_cases import load_weights, read_log
from safetensors.torch import load_file
from torch.testing import assert_close

from hf_gpt1_lstm import InputError, TrainingError
from hf_gpt1_lstm.training import distributed
from hf_gpt1_lstm.training.loop import TrainingStep


def get_precision(directory):
    return json.loads((directory / "run.json").read_bytes())["result"]["hardware"].split()[-1]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("mixed_precision", "fp8"),
        ("use_deepspeed", "true"),
        ("use_fsdp", "true"),
        ("use_megatron_lm", "true"),
        ("use_parallelism_config", "true"),
        ("gradient_accumulation_steps", "4"),
        ("mixed_precision", "fp16"),  # on a CPU
    ],
)
def test_unsupported_option_is_rejected_by_name(option, value, tmp_path, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_{option.upper()}", value)
    with pytest.raises(InputError, match=f"{option}={value}"):
        tiny.train("lm", tmp_path / "out", max_steps=1, device="cpu", precision="auto")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("option", "setting", "expected"),
    [("bf16", "auto", "bf16"), ("no", "auto", "fp32"), ("bf16", "fp32", "fp32"), ("no", "bf16", "bf16")],
)
def test_precision_setting_overrides_launcher_and_validation_is_fp32(option, setting, expected, tmp_path, monkeypatch):
    def record_autocast(module, inputs):
        modes.add((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))

    modes = set()
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", option)
    with torch.nn.modules.module.register_module_forward_pre_hook(record_autocast):
        tiny.train("lm", tmp_path, max_steps=2, device="cpu", precision=setting)
    assert get_precision(tmp_path) == expected
    assert {autocast for is_training, autocast in modes if not is_training} == {False}
    assert ((True, True) in modes) == (expected == "bf16")


def test_dynamo_backend_compiles_training_and_matches_eager(tmp_path, monkeypatch):
    settings = {"dropout": False, "max_steps": 2, "optimizer": "sgd"}
    expected = run_cases.train_case("lm-gpt1", tmp_path, tmp_path / "eager", **settings)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    actual = run_cases.train_case("lm-gpt1", tmp_path, tmp_path / "compiled", **settings)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graph_count
    assert_close(load_weights(actual), load_weights(expected))


@pytest.fixture
def enable_loss_scaling(monkeypatch):
    """Accelerate creates a scaler only on a GPU, so this gives a CPU run one."""

    original_function = distributed.create_accelerator

    def enable(**scaler_options):
        @contextmanager
        def create_accelerator(*arguments):
            with original_function(*arguments) as accelerator:
                accelerator.scaler = scaler = torch.amp.GradScaler("cpu", **scaler_options)
                accelerator.unscale_gradients = lambda optimizers=(): [*map(scaler.unscale_, optimizers)]
                yield accelerator

        monkeypatch.setattr(distributed, "create_accelerator", create_accelerator)

    return enable


def train_until_step(step, monkeypatch, *arguments, **settings):
    original = TrainingStep.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainingStep, "__call__", lambda *args: 1 / 0 if args[2] == step else original(*args))
        run_cases.train_case(*arguments, **settings)


def test_loss_scaling_with_two_optimizers_matches_unscaled_run(enable_loss_scaling, tmp_path):
    expected = run_cases.train_case("translation", tmp_path, tmp_path / "unscaled", max_steps=4)
    enable_loss_scaling(growth_interval=1)
    actual = run_cases.train_case("translation", tmp_path, tmp_path / "scaled", max_steps=4)
    assert_close(load_weights(actual), load_weights(expected))


def test_overflow_skips_step_and_loss_scale_resumes(enable_loss_scaling, tmp_path, monkeypatch):
    enable_loss_scaling(init_scale=float(2**127), growth_interval=3)
    scale_loss = Accelerator.backward
    monkeypatch.setattr(Accelerator, "backward", lambda self, loss: scale_loss(self, loss * 8))
    train_until_step(5, monkeypatch, "lm", tmp_path, tmp_path / "resumed")
    tensors = load_file(tmp_path / "resumed/checkpoints/step-4/training.safetensors")
    assert tensors["scaler.0.scale"] < 2.0**127 and tensors["optimizer.0.step"] < 4
    runs = [run_cases.train_case("lm", tmp_path, tmp_path / name) for name in ("resumed", "uninterrupted")]
    assert_close(*map(load_weights, runs), atol=0, rtol=0)
    assert read_log(runs[0]) == read_log(runs[1])


def test_non_finite_gradients_at_minimum_loss_scale_raise(enable_loss_scaling, tmp_path, monkeypatch):
    enable_loss_scaling(init_scale=4.0)
    scale_loss = Accelerator.backward
    monkeypatch.setattr(Accelerator, "backward", lambda self, loss: scale_loss(self, loss * torch.nan))
    with pytest.raises(TrainingError, match=r"gradient_norm nan\) at step 3"):
        run_cases.train_case("lm", tmp_path, tmp_path / "out")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("case", ["lm", "classification", "translation"])
def test_mixed_precision_on_cuda_resumes_and_matches_fp32(case, precision, tmp_path, monkeypatch):
    settings = {"device": "cuda", "dropout": False, "learning_rate": 1e-3}
    expected = run_cases.train_case(case, tmp_path, tmp_path / "fp32", **settings)
    train_until_step(5, monkeypatch, case, tmp_path, tmp_path / "out", precision=precision, **settings)
    tensors = load_file(tmp_path / "out/checkpoints/step-4/training.safetensors")
    assert ("scaler.0.scale" in tensors) == (precision == "fp16")
    actual = run_cases.train_case(case, tmp_path, tmp_path / "out", precision=precision, **settings)
    assert get_precision(actual.out) == precision
    assert read_log(actual)[-2]["loss"] == pytest.approx(read_log(expected)[-2]["loss"], rel=0.05)


def test_launcher_that_starts_one_of_several_processes_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    tiny.train("lm", tmp_path / "one", max_steps=1)
    assert "only one process" not in caplog.text
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    tiny.train("lm", tmp_path / "several", max_steps=1)
    assert "only one process" in caplog.text


def test_accelerator_of_caller_is_unchanged(tmp_path):
    with distributed.isolate_accelerate_state():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
        tiny.train("lm", tmp_path, max_steps=1)
        assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 4)
