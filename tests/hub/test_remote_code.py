"""A saved model carries its code, and gives the same outputs with and without this package."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import tiny_images
import transformers
from mock_hub import hub  # noqa: F401

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.integrations.auto import AUTO_CLASS_BY_MODEL

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
SCRIPT = Path(__file__).with_name("load_remote_code.py")
MODELS = Path(ours.__file__).with_name("models")


def read_auto_map(directory):
    return json.loads((directory / "config.json").read_bytes()).get("auto_map")


@pytest.mark.usefixtures("hub")
def test_remote_code_matches_package_for_every_auto_class(tmp_path):
    cases = []
    for name in ("lm-gpt1", "lm-lstm", "translation-lstm", "captioning-resnet"):
        ours.push(FORMAT_1 / name, f"ada/{name}")
        config = transformers.AutoConfig.from_pretrained(FORMAT_1 / name)
        for model_class, auto_class in AUTO_CLASS_BY_MODEL.items():
            # The summarizer needs task tokens, and runs as remote code in test_task_guides.py.
            if model_class.config_class is type(config) and model_class is not ours.GPT1ForConditionalGeneration:
                cases.append([f"ada/{name}", auto_class.__name__])
    assert len(cases) == len(AUTO_CLASS_BY_MODEL) - 1 == 12
    compute_outputs = runpy.run_path(SCRIPT)["compute_outputs"]
    expected = [compute_outputs(*case)[2] for case in cases]

    process = subprocess.run(
        [sys.executable, SCRIPT, json.dumps(cases), tmp_path], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    for index, (first, resaved) in enumerate(json.loads(process.stdout)):
        assert first == resaved == pytest.approx(expected[index], abs=1e-5), cases[index]
        assert compute_outputs(tmp_path / f"again{index}", cases[index][1])[2] == pytest.approx(first, abs=1e-5)


def test_foreign_code_is_neither_run_nor_saved_again(tmp_path):
    directory = Path(shutil.copytree(FORMAT_1 / "lm-lstm", tmp_path / "old"))
    for name in ("modeling_lstm.py", "theirs.py"):
        (directory / name).write_text("raise SystemExit('foreign code ran')")
    foreign_auto_map = {
        "AutoConfig": "theirs.Config",
        "AutoModelForCausalLM": "modeling_lstm.X",
        "AutoModelForMaskedLM": "a--b.X",
    }
    for name, entries in [("config", foreign_auto_map), ("tokenizer_config", {"AutoTokenizer": ["theirs.X", None]})]:
        file = directory / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"auto_map": entries}))
    assert ours.score(directory, None, ["the soup"]) == ours.score(FORMAT_1 / "lm-lstm", None, ["the soup"])
    ours.load_tokenizer(directory).save_pretrained(directory)
    transformers.AutoModelForCausalLM.from_pretrained(directory).save_pretrained(directory)
    assert (directory / "modeling_lstm.py").read_bytes() == (MODELS / "modeling_lstm.py").read_bytes()
    assert not [file.name for file in directory.glob("*.json") if "theirs" in file.read_text()]
    assert read_auto_map(directory) == {"AutoConfig": "configuration_lstm.LSTMConfig"} | {
        auto_class.__name__: f"modeling_lstm.{model_class.__name__}"
        for model_class, auto_class in AUTO_CLASS_BY_MODEL.items()
        if model_class.config_class is ours.LSTMConfig
    }


def test_user_subclass_is_saved_without_code(tmp_path):
    class UserModel(ours.LSTMForCausalLM):
        pass

    tiny.model("lstm", "ForCausalLM").save_pretrained(tmp_path / "ours")
    UserModel.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "mine")
    assert not [*(tmp_path / "mine").glob("*.py")] and read_auto_map(tmp_path / "mine") is None


def test_captioner_config_omits_backbone_path(tmp_path):
    backbone = transformers.AutoModel.from_pretrained(tiny_images.save_backbone(tmp_path / "backbone"))
    config = ours.ImageCaptionerConfig(vision_config=backbone.config, vocab_size=9, embedding_size=8, hidden_size=8)
    ours.ImageCaptionerForConditionalGeneration(config, backbone).save_pretrained(tmp_path / "captioner")
    assert str(tmp_path) not in (tmp_path / "captioner" / "config.json").read_text()
