"""The manual's examples run, and its links resolve.

A page's `sh` and `python` blocks run in order, in an empty directory, against a mock Hub that holds tiny models under
the public names. An example that names a new file or directory needs an entry in `FILES`.
"""

import ast
import importlib.util
import json
import re
import shlex
import shutil
import subprocess
from functools import partial, wraps
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest
import tiny
import tiny_images
import transformers
from ecosystem import STORED, save_upstream_gpt
from huggingface_hub import constants
from markdown_it import MarkdownIt
from mock_hub import Repository, hub  # noqa: F401
from tiny_images import feature_cache  # noqa: F401
from typer.main import get_command
from typer.testing import CliRunner

import hf_gpt1_lstm as ours
from hf_gpt1_lstm import api
from hf_gpt1_lstm.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=")  # the Hub client's own call to httpx

# What is parsed but not run: these pages, and any command or Python block that matches one of these patterns.
MEASUREMENTS = {"results.md", "performance.md"}
SKIP_PATTERNS = {
    "installs, logs in or tests": r"^(pip|hf|git|cd|scripts/(install|test)) |^scripts/(run|test)$",
    "needs a launcher": r"^(\w+=\S+ )?(torchrun|accelerate) |^TRAIN=",
    "serves until it is stopped": r"^gpt1-lstm demo |\bserve\(",
    "needs public data": r"scripts[/.](benchmarks|reproduce)|flickr8k/",
    "is a synopsis": r"\[--\w+ |\[\.\.\.\]",
}

REVIEWS = pd.DataFrame(tiny.reviews(24))
DISHES = pd.DataFrame(
    {"label": label, "review": f"{dish}{verdict}。"}
    for dish in ("米饭", "面条", "饺子", "包子", "牛肉", "豆腐")
    for label, verdict in [(1, "很好吃"), (1, "送得快"), (0, "太咸了"), (0, "都凉了")]
)
QUIZ = REVIEWS.assign(story=REVIEWS.text, question="how", first="good", second="bad", third="odd", right=[1, 2, 3] * 8)
EXAM = [{"item": {"stem": t, "options": [{"text": "good"}, {"text": "bad"}]}, "key": k} for t, k in REVIEWS.values]
CONLL = "\n".join(f"the O\n{text.split()[1]} B-thing\nwas O\n" for text in REVIEWS.text)
PAIRS = json.dumps(tiny.task_rows("summarization", 8))


def copy_stored_model(name):
    return partial(shutil.copytree, STORED / name)


def save_test_table(path):
    """For a classifier, and for a captioner."""
    tiny_images.image("red").save("red.png")
    REVIEWS.assign(image="red.png", caption="A red square.").to_csv(path, index=False)


# The synthetic files, by the names that the manual uses: each one's text, or a function that writes it.
FILES = {
    "corpus.txt book.txt sentences.txt endings.txt": "\n".join(REVIEWS.text),
    "train.de train.en val.de val.en test.de test.en": "\n".join(REVIEWS.text[:8]),
    "reviews.csv new.csv": REVIEWS.to_csv(index=False),
    "regions.csv": "item,condition,text\n1,a,the soup\n1,a,was great\n",
    "minimal_pairs.csv": "sentence_good,sentence_bad,phenomenon\nthe soup,soup the,order\n",
    "test_nbest.csv dev_nbest.csv": "id,text,score,reference\na,THE SOUP,-1,THE SOUP WAS\na,THE SOUP WAS,-2,",
    "waimai.csv": DISHES.to_csv(index=False),
    "CoLA/train.tsv": "\n".join(f"x\t{int(label == 'good')}\t\t{text}" for text, label in REVIEWS.values),
    "quiz.csv": QUIZ.drop(columns=["text", "label"]).to_csv(index=False),
    "exam.jsonl": "\n".join(map(json.dumps, EXAM)),
    "train.conll dev.conll": CONLL,
    "train.json val.json new.json": PAIRS,
    "test.csv": save_test_table,
    "captions.csv": lambda path: tiny_images.save_table(path.parent, 8),
    "holiday/": lambda path: (path.mkdir(), tiny_images.image("blue").save(path / "sea.png")),
    "photo.jpg": tiny_images.image("red").save,
    "MODEL runs/lm": copy_stored_model("lm-lstm"),
    "runs/reviews": copy_stored_model("classification-lstm"),
    "runs/quiz": copy_stored_model("multiple-choice-gpt1"),
    "runs/translator": copy_stored_model("translation-lstm"),
    "runs/nli": lambda path: tiny.train("entailment", path, max_steps=1),
}
# The names that a Python fragment may use without defining them.
IMPLICIT_NAMES = {
    "hf_gpt1_lstm": lambda: ours,
    "pipeline": lambda: transformers.pipeline,
    "model": lambda: tiny.model("gpt1", "ForSequenceClassification"),
    "trainer": lambda: transformers.Trainer(IMPLICIT_NAMES["model"](), transformers.TrainingArguments(use_cpu=True)),
}


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_examples(page):
    """(location, language, text) for each Python block and each command."""
    for block in parse_markdown(page):
        if block.type != "fence" or block.info in ("", "text", "toml", "json", "csv"):
            continue
        location = f"{page.name}:{block.map[0] + 1}"
        assert block.info in ("python", "sh"), f"{location}: mark an example as python or sh"
        if block.info == "python":
            yield location, "python", block.content
            continue
        subprocess.run(["sh", "-n"], input=block.content.encode(), check=True)
        for line in block.content.replace("\\\n", " ").splitlines():
            if command := re.sub(r"(^|\s)# .*", "", line).strip():
                yield location, "sh", re.sub(r"^(scripts/run|python -m hf_gpt1_lstm) ", "gpt1-lstm ", command)


def get_skip_reasons(page, text):
    reasons = {reason for reason, pattern in SKIP_PATTERNS.items() if re.search(pattern, text)}
    return reasons | {"needs public data"} if page.name in MEASUREMENTS else reasons


def create_files(example):
    for names, content in FILES.items():
        for name in names.split():
            if re.search(rf"(?<!--out )(?<![\w/.]){re.escape(name)}(?![\w/.])", example) and not Path(name).exists():
                Path(name).parent.mkdir(exist_ok=True)
                content(Path(name)) if callable(content) else Path(name).write_text(content, encoding="utf-8")


@wraps(api.run_training)
def train_briefly(task, inputs, out, recipe, overwrite, settings, check):
    """Train for two steps. Examples on one page may use the same `out`, so it is deleted first."""
    shutil.rmtree(out, ignore_errors=True)
    settings = settings | {"max_steps": 2, "precision": "fp32"}
    return train_briefly.__wrapped__(task, inputs, out, recipe, overwrite, settings, check)


@pytest.fixture(scope="module")
def public_models(tmp_path_factory):
    gpt1, gpt2, resnet = (tmp_path_factory.mktemp("public") for _ in range(3))
    save_upstream_gpt(gpt1)
    size = {"vocab_size": len(ours.load_tokenizer(gpt1)), "n_embd": 8, "n_layer": 1, "n_head": 1}
    transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig(**size)).save_pretrained(gpt1)  # 512 positions
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, bos_token_id=0, eos_token_id=0)).save_pretrained(gpt2)
    ours.load_tokenizer(gpt1).save_pretrained(gpt2)
    tiny_images.save_backbone(resnet)
    directories = {"openai-community/openai-gpt": gpt1, "openai-community/gpt2": gpt2, "microsoft/resnet-50": resnet}
    return {
        name: {file.name: file.read_bytes() for file in directory.iterdir()} for name, directory in directories.items()
    }


@pytest.fixture
def example_environment(request, public_models, tmp_path, monkeypatch):
    request.getfixturevalue("hub").repos |= {name: Repository(False, files) for name, files in public_models.items()}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "run_training", train_briefly)
    monkeypatch.setattr("hf_gpt1_lstm.loading.vocabulary_coverage.MIN_COVERAGE", 0)  # the tiny GPT-1 has few words
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / ".assets")


@for_each_page
@pytest.mark.usefixtures("example_environment")
def test_examples_run(page):
    if page.name == "export.md":
        pytest.importorskip("onnxruntime")
    namespace = {}
    for location, language, text in list_examples(page):
        if get_skip_reasons(page, text):
            continue
        print(location, text)  # pytest shows it after a failure
        create_files(text)
        if language == "python":
            used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
            namespace |= {name: create() for name, create in IMPLICIT_NAMES.items() if name in used - namespace.keys()}
            exec(compile(text, location, "exec"), namespace)
        else:
            program, *arguments = shlex.split(text)
            assert program == "gpt1-lstm", (
                f"{location}: this test cannot run {program}, and no SKIP_PATTERNS entry matches"
            )
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output


@for_each_page
def test_unexecuted_examples_parse(page):
    for location, language, text in list_examples(page):
        if language == "python":
            compile(text, location, "exec")
        elif text.startswith("gpt1-lstm ") and "is a synopsis" not in get_skip_reasons(page, text):
            _, name, *arguments = shlex.split(text)
            get_command(app).commands[name].make_context(name, arguments)
        for script in re.findall(r"\bscripts/[\w/.]+", text):
            assert (ROOT / script).exists(), f"{location}: there is no {script}"
        for module in re.findall(r"-m ([\w.]+)", text):
            assert (ROOT / module.replace(".", "/")).is_dir() or importlib.util.find_spec(module), location


def list_anchors(page):
    """The anchors that GitHub derives from the headings."""
    tokens = parse_markdown(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    """A link such as [`Block.forward`](modeling_gpt1.py) must also name something that its file defines."""
    broken, parts = [], [part for token in parse_markdown(page) for part in token.children or []]
    for index, part in enumerate(parts):
        target = unquote(part.attrs.get("href") or part.attrs.get("src") or "")
        if not target or re.match(r"\w+:", target):
            continue
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in list_anchors(path)):
            broken.append(target)
        elif path.suffix == ".py" and (label := parts[index + 1]).type == "code_inline" and ".py" not in label.content:
            scope = ast.parse(path.read_text(encoding="utf-8")).body
            for step in label.content.split("."):
                scope = next((node.body for node in scope if getattr(node, "name", None) == step), [])
            broken += [] if scope else [f"{label.content} in {target}"]
    assert not broken
