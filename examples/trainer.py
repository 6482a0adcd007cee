"""Fine-tune GPT-1 as a classifier with an upstream Trainer.

python examples/trainer.py openai-community/openai-gpt reviews.csv runs/reviews

The table has the columns `text` and `label`.
"""

import sys
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, EvalPrediction, Trainer, TrainingArguments

from hf_gpt1_lstm import create_checkpoint
from hf_gpt1_lstm.training.loss_terms import log_loss_terms


def compute_accuracy(prediction: EvalPrediction) -> dict[str, float]:
    logits, labels = prediction
    return {"accuracy": float((logits.argmax(axis=-1) == labels).mean())}


def main(name: str, table: str, out: str, learning_rate: float = 6.25e-5, epochs: int = 3) -> dict[str, float]:
    rows = Dataset.from_csv(table).class_encode_column("label")
    labels = dict(enumerate(rows.features["label"].names))
    with tempfile.TemporaryDirectory() as checkpoint:
        create_checkpoint("classification", checkpoint, name)  # its tokenizer gives `start text extract`
        model = AutoModelForSequenceClassification.from_pretrained(checkpoint, id2label=labels)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    data = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True).train_test_split(0.1, seed=0)

    arguments = TrainingArguments(
        out,
        learning_rate=learning_rate,
        num_train_epochs=epochs,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,  # with its optimizer, each checkpoint of the released GPT-1 takes 1.4 GB
        logging_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",  # or "task_loss": the default, "loss", includes the auxiliary term
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        compute_metrics=compute_accuracy,
    )
    log_loss_terms(trainer)  # loss = task_loss + lm_coef * lm_loss
    trainer.train()
    trainer.save_model()
    return trainer.evaluate()


if __name__ == "__main__":
    print(main(sys.argv[1], sys.argv[2], sys.argv[3]))
