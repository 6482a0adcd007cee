"""Tiny seeded models, batches and data for the tests."""

import random

import torch

import hf_gpt1_lstm as ours

VOCAB, START, DELIMITER, EXTRACT = 23, 20, 21, 22
FAMILIES = ["gpt1", "lstm", "gru", "rnn"]
HEADS = ["Model", "ForCausalLM", "ForSequenceClassification", "ForMultipleChoice", "ForTokenClassification"]


def config(family, **fields):
    """Dropout is off, and the weights are large, to expose mistakes that near-zero activations would hide."""
    shared = {"vocab_size": VOCAB, "delimiter_token_id": DELIMITER, "classifier_dropout": 0.0}
    if family == "gpt1":
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 256, "initializer_range": 0.3}
        return ours.GPT1Config(**shared | sizes | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} | fields)
    sizes = {"embedding_size": 8, "hidden_size": 12, "num_hidden_layers": 2, "initializer_range": 2.0}
    dropouts = {"dropout": 0, "embedding_dropout": 0, "weight_dropout": 0}
    return ours.LSTMConfig(**shared | sizes | dropouts | {"cell": family} | fields)


def model(family, head, **fields):
    torch.manual_seed(0)
    instance = getattr(ours, ("GPT1" if family == "gpt1" else "LSTM") + head)(config(family, **fields))
    with torch.no_grad():
        for name, parameter in instance.named_parameters():
            if "bias" in name or "layers" in name or "projection" in name:
                parameter.normal_(std=0.3)
    return instance.eval()


def pad(rows, side="right", length=None):
    """Padding is an ordinary token id, so a model that reads it gives a wrong result."""
    length = length or max(map(len, rows))
    ids, mask = torch.full((len(rows), length), 7), torch.zeros(len(rows), length, dtype=torch.long)
    for index, row in enumerate(rows):
        span = slice(0, len(row)) if side == "right" else slice(length - len(row), length)
        ids[index, span], mask[index, span] = torch.tensor(row, dtype=torch.long), 1
    return {"input_ids": ids, "attention_mask": mask}


def pad_options(questions, side="right"):
    max_count = max(map(len, questions))
    batch = pad([row for options in questions for row in [*options, *[[]] * (max_count - len(options))]], side)
    return {name: tensor.unflatten(0, (len(questions), max_count)) for name, tensor in batch.items()}


def words(rng, max_count=6):
    """From a small alphabet, so that rows often share prefixes."""
    return [rng.randrange(3) if rng.random() < 0.6 else rng.randrange(START) for _ in range(rng.randint(0, max_count))]


def pairs(seed, count=5, max_count=6):
    rng = random.Random(seed)
    return [[START, *words(rng, max_count), DELIMITER, *words(rng, max_count), EXTRACT] for _ in range(count)]


def questions(seed, count=4, max_count=6):
    rng = random.Random(seed)
    contexts = [words(rng, max_count) for _ in range(count)]
    return [[[START, *c, DELIMITER, *words(rng), EXTRACT] for _ in range(rng.randint(2, 4))] for c in contexts]


THINGS = ["soup", "film", "book", "song", "hotel", "train", "garden", "lesson"]
MOODS = {"good": ["great", "lovely", "superb"], "bad": ["awful", "dull", "poor"]}


def reviews(count=48, seed=0):
    rng = random.Random(seed)
    labels = [rng.choice(list(MOODS)) for _ in range(count)]
    return [{"text": f"the {rng.choice(THINGS)} was {rng.choice(MOODS[label])}", "label": label} for label in labels]


def task_rows(task, count=48):
    """Rows that a tiny model can learn."""
    rows, rng = reviews(count), random.Random(1)
    if task == "lm":
        return [row["text"] for row in rows]
    if task == "tagging":  # the first two words' tags depend on the last word
        return [{"tokens": r["text"].split(), "tags": [f"B-{r['label']}", f"I-{r['label']}", "O", "O"]} for r in rows]
    if task in ("translation", "summarization"):
        return [{"source": row["text"], "target": f"{row['label']} {row['text'].split()[1]}"} for row in rows]
    if task == "entailment":
        return [{"premise": row["text"], "hypothesis": "good", "label": row["label"]} for row in rows]
    if task == "similarity":
        score = {"good": 45.5, "bad": 10.25}
        return [{"sentence1": row["text"], "sentence2": "it was good", "label": score[row["label"]]} for row in rows]
    if task == "multiple-choice":
        orders = [rng.sample(["great", "awful", "dull"][: rng.randint(2, 3)], 2) for _ in rows]
        orders = [order if "great" in order else [*order, "great"] for order in orders]
        return [
            {"context": row["text"], "choices": order, "label": order.index("great")}
            for row, order in zip(rows, orders, strict=True)
        ]
    return rows


SIZES = {
    "gpt1": {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32},
    "lstm": {"embedding_size": 32, "hidden_size": 64, "num_hidden_layers": 1},
}


def train(task, out, family="lstm", data=None, **settings):
    defaults = {"vocabulary": "word", "min_count": 1, "batch_size": 8, "precision": "fp32"}
    defaults |= {"learning_rate": 0.002 if family == "gpt1" else 0.01}
    defaults |= {"max_length": 8} if task == "lm" else {}
    data = task_rows(task) if data is None else data
    return ours.train(task, data, out=out, model=family, **defaults | SIZES[family] | settings)
