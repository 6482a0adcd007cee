"""The steps of transformers' task guides, on small data. Nothing here imports the package.

As a script, it runs the guides with the package made unimportable, so that every model loads as remote code.
"""

import json
import sys

import numpy as np
import torch
import transformers as hf
from datasets import Dataset
from PIL import Image

COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
THINGS = ["soup", "film", "book", "song"]
MOODS = {"awful": "bad", "dull": "bad", "great": "good", "lovely": "good"}
REVIEWS = [
    {"text": f"the {thing} was {'very ' * (index % 2)}{word}", "mood": mood, "thing": thing}
    for index, thing in enumerate(THINGS)
    for word, mood in MOODS.items()
]
LABELS = ["bad", "good", "unused"]
TAGS = ["O", "B-bad", "B-good"]


def train_model(model, out, dataset, steps, trainer_options, **arguments):
    """Train, evaluate, reload the best checkpoint and save it. Returns the metrics."""
    arguments = {"max_steps": steps, "learning_rate": 0.01, "per_device_train_batch_size": 16} | arguments
    arguments |= {"eval_strategy": "steps", "eval_steps": steps, "save_steps": steps, "load_best_model_at_end": True}
    arguments |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "per_device_eval_batch_size": 16}
    prefix = "Seq2Seq" if arguments.get("predict_with_generate") else ""
    training_arguments = getattr(hf, f"{prefix}TrainingArguments")(out, **arguments)
    datasets = {"train_dataset": dataset, "eval_dataset": dataset}
    trainer = getattr(hf, f"{prefix}Trainer")(model, training_arguments, **datasets, **trainer_options)
    trainer.train()
    trainer.save_model()
    return next(logs for logs in trainer.state.log_history if "eval_loss" in logs)


def compute_accuracy(prediction):
    logits, labels = prediction
    return {"accuracy": float((logits.argmax(axis=-1) == labels)[labels != -100].mean())}


def run_causal_lm(checkpoint, out, steps, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint, **options)
    ids = [token for row in tokenizer([row["text"] + "\n" for row in REVIEWS])["input_ids"] for token in row]
    blocks = Dataset.from_dict({"input_ids": [ids[start : start + 8] for start in range(0, len(ids) - 7, 4)]})
    tokenizer.pad_token = tokenizer.eos_token
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint, **options)
    train_model(model, out, blocks, steps, {"data_collator": collator, "processing_class": tokenizer})
    generator = hf.pipeline("text-generation", out, **options)
    return generator("the film", max_new_tokens=1, do_sample=False)[0]["generated_text"]


def run_text_classification(checkpoint, out, steps, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint, **options)
    dataset = Dataset.from_list([row | {"label": LABELS.index(row["mood"])} for row in REVIEWS])
    dataset = dataset.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    labels = {"id2label": dict(enumerate(LABELS)), "label2id": {name: index for index, name in enumerate(LABELS)}}
    model = hf.AutoModelForSequenceClassification.from_pretrained(checkpoint, num_labels=3, **labels, **options)
    trainer_options = {"data_collator": hf.DataCollatorWithPadding(tokenizer), "compute_metrics": compute_accuracy}
    train_model(model, out, dataset, steps, trainer_options | {"processing_class": tokenizer})
    classifier = hf.pipeline("sentiment-analysis", out, **options)
    return [result["label"] for result in classifier(["the soup was dull", "the book was great"])]


def run_multiple_choice(checkpoint, out, steps, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint, **options)

    def encode_question(row, index):
        endings = ["was great", "was very dull"][:: 1 - 2 * (index % 2)]
        return {**tokenizer([f"the {row['thing']}"] * 2, endings, truncation=True), "label": index % 2}

    dataset = Dataset.from_list(REVIEWS).map(encode_question, with_indices=True)
    model = hf.AutoModelForMultipleChoice.from_pretrained(checkpoint, **options)
    trainer_options = {"data_collator": hf.DataCollatorForMultipleChoice(tokenizer), "processing_class": tokenizer}
    train_model(model, out, dataset, steps, trainer_options | {"compute_metrics": compute_accuracy})
    pairs = [["the song", "was very dull"], ["the song", "was great"]]
    inputs = hf.AutoTokenizer.from_pretrained(out, **options)(pairs, return_tensors="pt", padding=True)
    model = hf.AutoModelForMultipleChoice.from_pretrained(out, **options)
    return (
        model(**{name: value[None] for name, value in inputs.items()}, labels=torch.tensor([0])).logits.argmax().item()
    )


def run_token_classification(checkpoint, out, steps, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint, **options)

    def encode_sentence(row):
        words = row["text"].split()
        encoding = tokenizer(words, is_split_into_words=True, truncation=True)
        tags = [TAGS.index(f"B-{MOODS[word]}") if word in MOODS else 0 for word in words]
        word_ids = encoding.word_ids()
        pairs = zip([None, *word_ids], word_ids, strict=False)
        return {**encoding, "labels": [-100 if word in (None, previous) else tags[word] for previous, word in pairs]}

    dataset = Dataset.from_list(REVIEWS).map(encode_sentence)
    labels = {"id2label": dict(enumerate(TAGS)), "label2id": {name: index for index, name in enumerate(TAGS)}}
    model = hf.AutoModelForTokenClassification.from_pretrained(checkpoint, num_labels=3, **labels, **options)
    trainer_options = {"data_collator": hf.DataCollatorForTokenClassification(tokenizer), "processing_class": tokenizer}
    train_model(model, out, dataset, steps, trainer_options | {"compute_metrics": compute_accuracy})
    return [entity["entity"] for entity in hf.pipeline("ner", out, **options)("the soup was lovely")]


def run_seq2seq(checkpoint, out, steps, encode_batch, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint, **options)
    dataset = Dataset.from_list(REVIEWS).map(lambda batch: encode_batch(tokenizer, batch), batched=True)

    def compute_exact_match(prediction):
        texts = (tokenizer.batch_decode(np.where(ids == -100, tokenizer.pad_token_id, ids), True) for ids in prediction)
        return {"exact_match": float(np.mean([a == b for a, b in zip(*texts, strict=True)]))}

    model = hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, **options)
    trainer_options = {"data_collator": hf.DataCollatorForSeq2Seq(tokenizer, model=checkpoint)}
    trainer_options |= {"processing_class": tokenizer, "compute_metrics": compute_exact_match}
    arguments = {"predict_with_generate": True, "generation_max_length": 12}
    metrics = train_model(model, out, dataset, steps, trainer_options, **arguments)
    tokenizer = hf.AutoTokenizer.from_pretrained(out, **options)
    input_ids = tokenizer("the book was great", return_tensors="pt").input_ids
    output = hf.AutoModelForSeq2SeqLM.from_pretrained(out, **options).generate(input_ids, max_new_tokens=12)
    return [tokenizer.decode(output[0], skip_special_tokens=True), metrics["eval_exact_match"]]


def run_translation(checkpoint, out, steps, **options):
    def encode_batch(tokenizer, batch):
        return tokenizer(batch["text"], text_target=batch["mood"], max_length=128, truncation=True)

    return run_seq2seq(checkpoint, out, steps, encode_batch, **options)


def run_summarization(checkpoint, out, steps, **options):
    def encode_batch(tokenizer, batch):
        labels = tokenizer(text_target=batch["mood"], max_length=128, truncation=True)["input_ids"]
        return {**tokenizer(batch["text"], max_length=1024, truncation=True), "labels": labels}

    return run_seq2seq(checkpoint, out, steps, encode_batch, **options)


def get_caption(color):
    return f"a {color} square" + " again" * (color == "blue")


def run_captioning(checkpoint, out, steps, **options):
    processor = hf.AutoProcessor.from_pretrained(checkpoint, **options)

    def encode_batch(batch):
        images = [Image.new("RGB", (40, 32), COLORS[color]) for color in batch["color"]]
        inputs = processor(images=images, text=[*map(get_caption, batch["color"])], padding="max_length")
        inputs.update({"labels": inputs["input_ids"]})
        return inputs

    def compute_exact_match(prediction):
        logits, labels = prediction
        texts = (processor.batch_decode(ids, skip_special_tokens=True) for ids in (logits.argmax(-1), labels))
        return {"exact_match": float(np.mean([a == b for a, b in zip(*texts, strict=True)]))}

    dataset = Dataset.from_dict({"color": list(COLORS)})
    dataset.set_transform(encode_batch)
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint, **options)
    arguments = {"remove_unused_columns": False, "label_names": ["labels"], "learning_rate": 0.03}
    metrics = train_model(model, out, dataset, steps, {"compute_metrics": compute_exact_match}, **arguments)
    pixel_values = processor(images=Image.new("RGB", (40, 32), COLORS["blue"]), return_tensors="pt").pixel_values
    model = hf.AutoModelForImageTextToText.from_pretrained(out, **options)
    ids = model.generate(pixel_values=pixel_values, max_length=50)
    return [processor.batch_decode(ids, skip_special_tokens=True)[0], metrics["eval_exact_match"]]


def run_lora(checkpoint, out, steps, **options):
    """A classifier's adapter over a language model that gains the task tokens."""
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint, **options)
    model = hf.AutoModelForSequenceClassification.from_pretrained(
        checkpoint, id2label=dict(enumerate(LABELS)), **options
    )
    model.add_task_tokens(tokenizer)
    from peft import LoraConfig, get_peft_model

    rows = [{**tokenizer(row["text"]), "label": LABELS.index(row["mood"])} for row in REVIEWS]
    train_model(get_peft_model(model, LoraConfig()), out, rows, steps, {"processing_class": tokenizer})
    classifier = hf.pipeline("text-classification", out, **options)
    return [result["label"] for result in classifier(["the soup was dull", "the book was great"])]


def run_guide(guide, checkpoint, out, steps, **options):
    torch.manual_seed(0)
    return globals()[f"run_{guide}"](str(checkpoint), str(out), steps, **options)


if __name__ == "__main__":
    import gc

    sys.modules["hf_gpt1_lstm"] = None  # so that importing it fails
    assert hf.Seq2SeqTrainer and hf.pipeline
    gc.freeze()  # Trainer calls `gc.collect`, which would traverse the imported modules
    results = [run_guide(*case, trust_remote_code=True) for case in json.loads(sys.argv[1])]
    print(json.dumps(results))
