"""One task's data and small model, and how a user runs each action through each interface."""

import json
import shutil
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

import hf_gpt1_lstm
from hf_gpt1_lstm.tasks.registry import load_task_model

from .synthetic import generate_task_row

PRELOADED = [__name__, "transformers.trainer", "transformers.pipelines", "hf_gpt1_lstm.metrics.classification"]
SIZES: dict[str, dict[str, Any]] = {
    "lstm": {"embedding_size": 32, "hidden_size": 32},
    "gpt1": {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 512},
}
PIPELINES = {
    **dict.fromkeys(("classification", "entailment", "similarity"), "text-classification"),
    "lm": "sentence-scoring",
    "multiple-choice": "multiple-choice",
    "tagging": "token-classification",
    "translation": "text-translation",
    "summarization": "text-summarization",
    "captioning": "image-captioning",
}
MIN_ROWS = 16  # for validation, and the fewest to train on
MAX_NEW_TOKENS = {"lstm": 10_000, "gpt1": 500}


@dataclass
class Case:
    task: str
    family: str
    words: int
    temporary_directory: Path

    def __post_init__(self) -> None:
        self.family = "lstm" if self.task in ("translation", "captioning") else self.family
        self.directory = self.temporary_directory / f"{self.task}-{self.words}"
        self.directory.mkdir()
        self.model, self.out, self.start = self.directory / "model", self.directory / "out", self.family
        if self.task == "captioning":
            self.start = str(self.directory / "backbone")
            config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
            transformers.AutoModel.from_config(config).save_pretrained(self.start)
            transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(self.start)
        # Enough steps for a model that writes text to learn to end it.
        steps = 40 if self.task in ("translation", "summarization", "captioning") else 1
        with redirect_stderr(StringIO()):
            self._train(400, self.model, max_steps=steps, eval_steps=steps, batch_size=16, learning_rate=0.02)

    def supports(self, action: str, interface: str) -> bool:
        actions = ("score", "generate") if self.task == "lm" else ("predict",)
        if interface == "trainer":
            return action in ("train", "evaluate") and self.task not in ("summarization", "captioning")
        return action in actions or (action in ("train", "evaluate") and interface != "pipeline")

    def prepare(self, action: str, rows: int) -> None:
        """Outside the cell's time: write its data, and forget the image features of the cell before."""
        self.data(max(rows, MIN_ROWS) if action == "train" else 1 if action == "generate" else rows)
        shutil.rmtree(self.temporary_directory / "assets", ignore_errors=True)

    def data(self, rows: int, first: int = 0) -> Path:
        if not (path := self.directory / f"{first}-{rows}.jsonl").exists():
            records = [generate_task_row(self.task, number, self.words) for number in range(first, first + rows)]
            for number, record in enumerate(records if self.task == "captioning" else ()):
                pixels = np.random.default_rng(first + number).integers(0, 256, (32, 32, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(self.directory / record["image"])
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    def _files(self, rows: int) -> tuple[Path, Path]:
        return self.data(max(rows, MIN_ROWS)), self.data(MIN_ROWS, first=10**9)

    def _records(self, rows: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.data(rows).read_text().splitlines()]

    def _train(self, rows: int, out: Path, **settings: Any) -> None:
        train, valid = self._files(rows)
        hf_gpt1_lstm.train(self.task, train, out, valid, self.start, overwrite=True, **SIZES[self.family] | settings)

    def _new_tokens(self, rows: int) -> int:
        return min(rows, MAX_NEW_TOKENS[self.family])

    def command(self, action: str, rows: int) -> list[str]:
        """The arguments."""
        if action == "train":
            train, valid = self._files(rows)
            flags = [f"--set={name}={value}" for name, value in (SIZES[self.family] | {"epochs": 1}).items()]
            flags += [f"--train={train}", f"--valid={valid}", f"--model={self.start}", f"--out={self.out}"]
            return ["train", self.task, *flags, "--overwrite"]
        if action == "generate":
            return [action, str(self.model), "baba", f"--max-new-tokens={self._new_tokens(rows)}"]
        return [action, str(self.model), str(self.data(rows))]

    def python(self, action: str, rows: int) -> None:
        if action == "train":
            self._train(rows, self.out, epochs=1)
        elif action == "generate":
            hf_gpt1_lstm.generate(self.model, "baba", max_new_tokens=self._new_tokens(rows))
        elif action == "score":
            hf_gpt1_lstm.score(self.model, None, [record["text"] for record in self._records(rows)])
        else:
            getattr(hf_gpt1_lstm, action)(self.model, self.data(rows))

    def _texts(self, record: dict[str, Any]) -> list[Any]:
        """A row's inputs, without its label."""
        if self.task == "captioning":
            return [str(self.directory / record["image"])]
        return [value for name, value in record.items() if name not in ("label", "tags", "target")]

    def pipeline(self, action: str, rows: int) -> None:
        make: Any = transformers.pipeline
        if action == "generate":
            make("text-generation", str(self.model))("baba", max_new_tokens=self._new_tokens(rows), do_sample=False)
            return
        inputs: list[Any] = []
        for first, *second in map(self._texts, self._records(rows)):
            if self.task == "multiple-choice":
                inputs.append((first, second[0]))
            elif second:
                inputs.append({"text": first, "text_pair": second[0]})
            else:
                inputs.append(" ".join(first) if self.task == "tagging" else first)
        make(PIPELINES[self.task], str(self.model))(inputs)

    def trainer(self, action: str, rows: int) -> None:
        """With the upstream collator of the task."""
        _, model, tokenizer = load_task_model(self.model)
        examples = []
        for record in self._records(max(rows, MIN_ROWS) if action == "train" else rows):
            first, *second = self._texts(record)
            if self.task == "tagging":
                example = tokenizer(first, is_split_into_words=True)
                tags = [(model.config.label2id or {})[tag] for tag in record["tags"]]
                example["labels"] = [-100 if word is None else tags[word] for word in example.word_ids()]
            else:
                first = [first] * 2 if self.task == "multiple-choice" else first
                example = tokenizer(first, *second, text_target=record.get("target"))
                example |= {"label": record["label"]} if "label" in record else {}
            examples.append(dict(example))
        collators: dict[str, Any] = {
            "lm": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            "multiple-choice": transformers.DataCollatorForMultipleChoice(tokenizer),
            "tagging": transformers.DataCollatorForTokenClassification(tokenizer),
            "translation": transformers.DataCollatorForSeq2Seq(tokenizer),
        }
        sizes: dict[str, Any] = {f"per_device_{part}_batch_size": 32 for part in ("train", "eval")}
        arguments = transformers.TrainingArguments(str(self.out), num_train_epochs=1, **sizes)
        trainer = transformers.Trainer(
            model, arguments, collators.get(self.task), examples, examples, processing_class=tokenizer
        )
        getattr(trainer, action)()
