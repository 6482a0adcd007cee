import copy

import pytest
import tiny
import torch
import torch.nn.functional as F

import hf_gpt1_lstm
from hf_gpt1_lstm.models import quantization
from hf_gpt1_lstm.models.kernels_linear import has_onednn

MANY_ROWS = quantization.MAX_WEIGHT_ONLY_ROWS + 1


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (16, 1), (1, MANY_ROWS), (0,)])
@pytest.mark.parametrize(("inputs", "outputs"), [(256, 37), (50, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_operators", [True, False])
def test_int8_linear_is_within_two_percent_of_fp32(shape, inputs, outputs, dtype, has_operators, monkeypatch):
    if not has_operators:
        monkeypatch.setattr(quantization, "HAS_OPERATORS", False)
    torch.manual_seed(0)
    matrix, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(*shape, inputs)
    matrix[:, 3] *= 10
    matrix[1] = matrix[:, 2] = 0
    x[..., 5] *= 20
    actual, exact = quantization.Int8Linear(matrix, bias.to(dtype)).to(dtype)(x.to(dtype)), F.linear(x, matrix, bias)
    assert actual.dtype == dtype and actual.shape == exact.shape
    assert (actual - exact).norm() <= 0.02 * exact.norm()


@pytest.mark.skipif(not has_onednn(torch.bfloat16), reason="the kernel is used only with bf16 instructions")
def test_integer_kernel_matches_the_float_product_at_any_row_scale():
    torch.manual_seed(0)
    codes, row_codes = torch.randint(-127, 128, (37, 256), dtype=torch.int8), torch.randint(-127, 128, (9, 256))
    row_codes[:, 0] = row_codes[0] = codes[0] = 127  # would saturate a 16-bit sum
    row_codes[1], row_codes[2] = -127, 0
    rows, scales = row_codes * 2.0 ** torch.arange(-20, 25, 5)[:, None], torch.rand(37)
    expected = (rows.double() @ codes.double().T * scales).float()
    torch.testing.assert_close(quantization.multiply_quantized_rows(rows, codes, scales), expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize("row_count", [1, MANY_ROWS])
def test_int8_linear_can_be_copied_and_differentiated_after_inference(row_count):
    torch.manual_seed(0)
    matrix, x = torch.randn(16, 128).bfloat16(), torch.randn(row_count, 128).bfloat16()
    layer = quantization.Int8Linear(matrix, None)
    with torch.inference_mode():
        assert torch.equal(layer(x), copy.deepcopy(layer)(x))
    layer(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, matrix.sum(dim=0).expand_as(x), atol=0.3, rtol=0)


@pytest.fixture
def quantize_all_layers(monkeypatch):
    monkeypatch.setattr(quantization, "MIN_KERNEL_WEIGHT_SIZE", 256)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_reduced_precision_scores_are_close_to_fp32(trained, quantize_all_layers, family, precision):
    directory, texts = trained("lm", family), tiny.task_rows("lm", 5)
    for exact, quantized in zip(
        *(hf_gpt1_lstm.score(directory, None, texts, precision=p) for p in ("fp32", precision)), strict=True
    ):
        assert quantized.logprob != exact.logprob
        assert quantized.logprob == pytest.approx(exact.logprob, abs=0.15)
    assert hf_gpt1_lstm.generate(directory, "the soup", max_new_tokens=1, precision=precision) == "the soup was"


@pytest.mark.parametrize(
    ("task", "family"),
    [("classification", "gpt1"), ("tagging", "lstm"), ("summarization", "gpt1"), ("translation", "lstm")],
)
def test_int8_predicts_as_fp32_does(trained, quantize_all_layers, task, family):
    rows = tiny.task_rows(task, 8)
    exact, quantized = (hf_gpt1_lstm.predict(trained(task, family), rows, precision=p) for p in ("fp32", "int8"))
    assert [row["prediction"] for row in quantized] == [row["prediction"] for row in exact]


def test_saving_int8_model_is_rejected(trained, quantize_all_layers, tmp_path):
    model = hf_gpt1_lstm.load_model(trained("lm", "gpt1"), precision="int8")
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(tmp_path)
