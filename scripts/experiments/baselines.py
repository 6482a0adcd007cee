"""What a user would try first: linear models on sparse features, and a linear probe on a sentence encoder.

Each baseline trains on `train` and returns its predictions for `test`. scikit-learn computes the metrics.
"""

from collections.abc import Callable, Sequence
from itertools import batched, chain
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import FeatureUnion, make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler
from sklearn.svm import LinearSVC
from transformers import AutoModel, AutoTokenizer

from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.metrics import classification, compute_metric

from .registry import Experiment

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_BATCH_SIZE, MINILM_MAX_LENGTH = 64, 256
CRF_SETTINGS = {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "feature.possible_transitions": True}

type Baseline = Callable[[Experiment, Rows, Rows], Sequence[Any]]


def build_vectorizer() -> FeatureUnion:
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    return make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True))


def predict_with_linear_model(experiment: Experiment, train: Rows, test: Rows) -> Sequence[Any]:
    if experiment.task == "tagging":
        return _predict_tags(train, test)
    if experiment.task == "similarity":
        return _predict_pairs(train, test, is_regression=experiment.metric == "pearson")
    vectorizer = build_vectorizer()
    features = vectorizer.fit_transform(train.values["text"]), vectorizer.transform(test.values["text"])
    return _fit_and_predict(LinearSVC(C=0.5, random_state=0), train.values["label"], *features)


def predict_with_minilm_probe(experiment: Experiment, train: Rows, test: Rows) -> Sequence[Any]:
    embeddings, scaler = _embed_texts(train.values["text"] + test.values["text"]), StandardScaler()
    features = scaler.fit_transform(embeddings[: len(train)]), scaler.transform(embeddings[len(train) :])
    return _fit_and_predict(LogisticRegression(max_iter=1000), train.values["label"], *features)


BASELINES: dict[str, Baseline] = {"Linear": predict_with_linear_model, "MiniLM probe": predict_with_minilm_probe}


def list_baselines(experiment: Experiment) -> list[str]:
    return list(BASELINES) if experiment.is_english and experiment.task == "classification" else ["Linear"]


def score_predictions(experiment: Experiment, predictions: Sequence[Any], test: Rows) -> float:
    """The value of `experiment.metric`."""
    if experiment.task == "tagging":
        has_spans = experiment.metric == "f1"
        metrics = compute_metric(classification.TaggingMetrics, predictions, test.values["tags"], has_spans=has_spans)
        return metrics["f1" if has_spans else "accuracy"]
    references = test.values["label"]
    if experiment.metric == "pearson":
        return float(np.corrcoef(predictions, np.array(references, dtype=float))[0, 1])
    if experiment.metric == "micro_f1":
        binarizer = MultiLabelBinarizer().fit(chain(predictions, references))
        return float(f1_score(binarizer.transform(references), binarizer.transform(predictions), average="micro"))
    return float(accuracy_score(references, predictions))


def _fit_and_predict(classifier: Any, labels: list[Any], train_features: Any, test_features: Any) -> Sequence[Any]:
    """Where `labels` are lists, each label gets a binary classifier with balanced class weights."""
    if isinstance(labels[0], str):
        return classifier.fit(train_features, labels).predict(test_features)
    binarizer, classifiers = MultiLabelBinarizer(), OneVsRestClassifier(classifier.set_params(class_weight="balanced"))
    classifiers.fit(train_features, binarizer.fit_transform(labels))
    return binarizer.inverse_transform(classifiers.predict(test_features))


@torch.inference_mode()
def _embed_texts(texts: list[str]) -> np.ndarray:
    """The mean of each text's token states."""
    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    sequences = tokenizer(texts, truncation=True, max_length=MINILM_MAX_LENGTH).input_ids
    order = sorted(range(len(texts)), key=lambda index: len(sequences[index]))
    embeddings = torch.empty(len(texts), model.config.hidden_size)
    for indices in map(list, batched(order, MINILM_BATCH_SIZE, strict=False)):
        batch = tokenizer.pad({"input_ids": [sequences[index] for index in indices]}, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        embeddings[indices] = (model(**batch).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1)
    return embeddings.numpy()


def _predict_pairs(train: Rows, test: Rows, is_regression: bool) -> Sequence[Any]:
    """Logistic or ridge regression on three TF-IDF cosines, the word overlap and the lengths."""
    vectorizers = [
        TfidfVectorizer(sublinear_tf=True, **options).fit(train.values["sentence1"] + train.values["sentence2"])
        for options in ({}, {"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (1, 4)})
    ]

    def compute_features(rows: Rows) -> np.ndarray:
        first, second = rows.values["sentence1"], rows.values["sentence2"]
        cosines = [item.transform(first).multiply(item.transform(second)).sum(axis=1) for item in vectorizers]
        word_features = list(map(_compare_words, first, second, strict=True))
        return np.column_stack([*map(np.asarray, cosines), word_features])

    labels = np.array(train.values["label"], dtype=float if is_regression else str)
    model = make_pipeline(StandardScaler(), Ridge() if is_regression else LogisticRegression())
    return model.fit(compute_features(train), labels).predict(compute_features(test))


def _compare_words(first_text: str, second_text: str) -> list[float]:
    """The Jaccard index of the texts' words, then the shorter and the longer length."""
    first, second = first_text.lower().split(), second_text.lower().split()
    return [len({*first} & {*second}) / max(1, len({*first, *second})), *sorted([len(first), len(second)])]


def _predict_tags(train: Rows, test: Rows) -> list[list[str]]:
    """A linear-chain CRF."""
    import pycrfsuite  # in the bench extra

    trainer, tagger = pycrfsuite.Trainer(params=CRF_SETTINGS, verbose=False), pycrfsuite.Tagger()
    for words, tags in zip(train.values["tokens"], train.values["tags"], strict=True):
        trainer.append(_list_word_features(words), tags)
    with TemporaryDirectory() as directory:
        trainer.train(path := f"{directory}/model.crfsuite")
        with tagger.open(path):
            return [tagger.tag(_list_word_features(words)) for words in test.values["tokens"]]


def _list_word_features(words: list[str]) -> list[list[str]]:
    """For each word, the words within two positions of it, its affixes and its case."""
    padded = ["", "", *map(str.lower, words), "", ""]
    return [
        [f"word{offset - 2}={padded[index + offset]}" for offset in range(5)]
        + [f"prefix{length}={word[:length].lower()}" for length in (1, 2, 3)]
        + [f"suffix{length}={word[-length:].lower()}" for length in (1, 2, 3)]
        + [f"title={word.istitle()}", f"upper={word.isupper()}", f"digit={word.isdigit()}"]
        for index, word in enumerate(words)
    ]
