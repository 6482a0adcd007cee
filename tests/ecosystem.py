"""Every model class, with a tokenizer, ragged rows and an upstream collator, for the tests of other libraries."""

import random
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiny
import torch
import transformers
from tiny_images import vision_config

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

STORED = Path(__file__).with_name("fixtures") / "format-1"
CLASSES = [prefix + head for prefix in ("GPT1", "LSTM") for head in tiny.HEADS[1:]]
CLASSES += ["AttentionSeq2SeqForConditionalGeneration", "ImageCaptionerForConditionalGeneration"]
# Formats with a loss of their own.
VARIANTS = [
    "GPT1ForCausalLM/summarization",
    "LSTMForCausalLM/summarization",
    "GPT1ForSequenceClassification/similarity",
]
WORDS = list(string.ascii_lowercase[:17])  # with <unk>, the line end and the pad token, the ids below tiny.START
DECODER = {"vocab_size": tiny.VOCAB, "embedding_size": 8, "hidden_size": 12, "attention_size": 6, "dropout": 0}


def build_word_tokenizer():
    return build_tokenizer([" ".join(WORDS)], "word", min_count=1)


@dataclass
class Case:
    model: Any
    tokenizer: Any
    rows: list[dict]
    collator: Any

    def build_trainer(self, out, trainer_options=None, **arguments):
        is_seq2seq = self.model.config.is_encoder_decoder
        class_names = ("Seq2SeqTrainer", "Seq2SeqTrainingArguments") if is_seq2seq else ("Trainer", "TrainingArguments")
        trainer_class, arguments_class = (getattr(transformers, name) for name in class_names)
        defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no"}
        defaults |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "dataloader_pin_memory": False}
        return trainer_class(
            self.model,
            arguments_class(out, **defaults | arguments),
            data_collator=self.collator,
            train_dataset=self.rows,
            eval_dataset=self.rows,
            **trainer_options or {},
        )

    def collate(self):
        return self.collator([dict(row) for row in self.rows])


def build_case(name, **fields):
    """Seven rows of unequal length. Dropout is off."""
    name, _, task_format = name.partition("/")
    rng, tokenizer = random.Random(0), build_word_tokenizer()
    torch.manual_seed(0)

    def sample_text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 7)))

    def sample_target():
        return [*tokenizer.encode(sample_text()), ours.AttentionSeq2SeqConfig.eos_token_id]

    if name.startswith("ImageCaptioner"):
        fields = {"feature_dropout": 0, "freeze_backbone": True} | fields
        config = ours.ImageCaptionerConfig(vision_config=vision_config("resnet"), **DECODER | fields)
        labels = [torch.tensor([*sample_target(), *[-100] * 7][:8]) for _ in range(7)]
        rows = [{"pixel_values": torch.randn(3, 32, 32), "labels": label_ids} for label_ids in labels]
        return Case(getattr(ours, name)(config).eval(), tokenizer, rows, transformers.default_data_collator)
    if name.startswith("AttentionSeq2Seq"):
        model = getattr(ours, name)(ours.AttentionSeq2SeqConfig(**DECODER | fields)).eval()
        rows = [{**tokenizer(sample_text()), "labels": sample_target()} for _ in range(7)]
        return Case(model, tokenizer, rows, transformers.DataCollatorForSeq2Seq(tokenizer, model))

    head = name[4:]
    model = tiny.model(name[:4].lower(), head, task_format=task_format or None, **fields)
    if head == "ForCausalLM" and not task_format:
        rows = [dict(tokenizer(f"\n{sample_text()}")) for _ in range(7)]
        return Case(model, tokenizer, rows, transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))
    ours.add_task_tokens(model, tokenizer)
    if head == "ForMultipleChoice":
        rows = [
            {**tokenizer([sample_text()] * 2, [sample_text(), sample_text()]), "label": row_index % 2}
            for row_index in range(7)
        ]
        return Case(model, tokenizer, rows, transformers.DataCollatorForMultipleChoice(tokenizer))
    rows = [dict(tokenizer(sample_text(), sample_text())) for _ in range(7)]
    if head == "ForSequenceClassification":
        rows = [row | {"label": row_index % 2} for row_index, row in enumerate(rows)]
        return Case(model, tokenizer, rows, transformers.DataCollatorWithPadding(tokenizer))
    if head == "ForTokenClassification":
        rows = [row | {"labels": [-100, *(index % 2 for index in row["input_ids"][1:-1]), -100]} for row in rows]
        return Case(model, tokenizer, rows, transformers.DataCollatorForTokenClassification(tokenizer))
    for row in rows:
        source = row["input_ids"].index(tiny.DELIMITER) + 1
        row["labels"] = [-100] * source + row["input_ids"][source:]
    return Case(model, tokenizer, rows, transformers.DataCollatorForSeq2Seq(tokenizer))


def save_upstream_gpt(directory):
    """A checkpoint as the upstream classes write it, with a vocabulary of letters."""
    letters = string.ascii_lowercase + "'.\u200b"
    vocab = ["<unk>", *letters, *(letter + "</w>" for letter in letters), "\n</w>"]
    transformers.OpenAIGPTTokenizer({token: index for index, token in enumerate(vocab)}, []).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.3}
    model = transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig(vocab_size=len(vocab), **sizes))
    model.save_pretrained(directory)
    return model.eval()
