from itertools import chain
from pathlib import Path

from setuptools import find_packages, setup

# Each lower bound is the release that the tests ran on.
EXTRAS = {
    "chinese": ["rjieba>=0.2.2"],
    "demo": ["gradio>=6.34"],
    "lora": ["peft>=0.22"],
    # onnxruntime has no build for Python 3.15.
    "onnx": [
        f"{requirement}; python_version < '3.15'"
        for requirement in ("onnx>=1.24", "onnx-ir>=1.2", "onnxruntime>=1.32", "onnxscript>=0.7.2")
    ],
    "tensorboard": ["tensorboard>=2.22"],
}
CHECKS = ["pytest>=9.2", "pytest-xdist>=3.9", "hypothesis>=6.187", "ruff>=0.17", "mypy>=2.5", "playwright>=1.66"]
CHECKS += ["seqeval>=1.2.2", "pycocoevalcap>=1.2", "lm-eval>=0.4.13", "minicons>=0.3.39"]
CHECKS += ["trl>=1.21.1"]
BENCHMARK_PEERS = ["ctranslate2>=4.9", "minicons>=0.3.39", "python-crfsuite>=0.9.12"]

setup(
    name="hf-gpt1-lstm",
    version="0.3.0",
    description="GPT-1 and recurrent language models as first-class Hugging Face models",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.14",
    packages=find_packages(include=["hf_gpt1_lstm*"]),
    package_data={"hf_gpt1_lstm": ["py.typed", "hub/*.md", "training/recipes/*.toml"]},
    entry_points={"console_scripts": ["gpt1-lstm = hf_gpt1_lstm.cli.main:main"]},
    install_requires=[
        "torch>=2.16,<3",
        "transformers>=5.27.1,<6",
        "accelerate>=1.16",
        "datasets>=5.3",
        "evaluate>=0.4.6",
        "tokenizers>=0.23.3",
        "huggingface_hub>=2.10",
        "safetensors>=0.8",
        "filelock>=4.8",
        "jinja2>=3.1",
        "numpy>=2.6",
        "openpyxl>=3.1.5",
        "pandas>=3.1.2",
        "pyarrow>=27",
        "pyyaml>=6.0.5",
        "rapidfuzz>=4.1",
        "regex>=2027.1",
        "rich>=15",
        "matplotlib>=3.11",
        "pillow>=13.1",
        "rouge-score>=0.1.2",
        "sacrebleu>=2.6",
        "scikit-learn>=1.10",
        "scipy>=1.18",
        "typer>=0.37",
    ],
    extras_require=EXTRAS | {"dev": [*chain(*EXTRAS.values()), *CHECKS], "bench": BENCHMARK_PEERS},
)
