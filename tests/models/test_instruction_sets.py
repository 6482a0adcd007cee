"""The kernels' tests, with the processor's newer instruction sets disabled."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = ["test_kernels.py", "test_prepacked_weights.py", "test_quantization.py", "test_lstm.py"]
TESTS += [
    "test_seq2seq.py::test_bf16_trains",
    "test_conformance.py::test_training_step_matches_eager[LSTMForCausalLM-bf16]",
]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are x86's instruction sets")
@pytest.mark.parametrize(
    ("onednn", "aten"), [("AVX2", "avx2"), pytest.param("SSE41", "default", marks=pytest.mark.slow)]
)
def test_kernels_pass_without_bf16_and_avx512(onednn, aten):
    files = [str(Path(__file__).with_name(name)) for name in TESTS]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": onednn, "ATEN_CPU_CAPABILITY": aten}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
    assert "skipped" in result.stdout  # the bf16 kernels are not used
