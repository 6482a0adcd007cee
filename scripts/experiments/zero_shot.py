"""Multiple choice without training: the option with the best mean token log-probability, given the context."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from hf_gpt1_lstm import InputError, score
from hf_gpt1_lstm.data.columns import FieldSpec, ReadOptions
from hf_gpt1_lstm.data.readers.rows import read_rows
from hf_gpt1_lstm.tasks.registry import load_language_model

from .public_files import open_input_file

CONNECTIVES = {"cause": "because", "effect": "so"}
ANSWERS = {"1": 0, "2": 1}


@dataclass(frozen=True)
class Question:
    context: str
    options: list[str]
    answer: int  # from 0


def read_story_cloze(path: Path) -> list[Question]:
    columns = {
        "context": [f"InputSentence{number}" for number in (1, 2, 3, 4)],
        "choices": ["RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2"],
        "label": ["AnswerRightEnding"],
    }
    rows = read_rows(
        path, [FieldSpec("context"), FieldSpec("choices", "texts"), FieldSpec("label", "label")], ReadOptions(columns)
    )
    questions = []
    for index, (story, endings, answer) in enumerate(
        zip(*(rows.values[field_name] for field_name in columns), strict=True)
    ):
        if answer not in ANSWERS:
            raise InputError(
                f"{rows.format_location(index)} has the answer {answer!r}, but it must be 1 or 2. Correct it."
            )
        questions.append(Question(story, endings, ANSWERS[answer]))
    return questions


def read_copa(path: Path) -> list[Question]:
    """A connective says what is asked for: "I emptied my pockets so", then "I retrieved a ticket stub."."""
    questions = []
    try:
        for item in ElementTree.fromstring(open_input_file(path).read_text().strip()).iter("item"):
            texts = {part.tag: (part.text or "").strip() for part in item}
            context = f"{texts['p'].removesuffix('.')} {CONNECTIVES[item.attrib['asks-for']]}"
            answer = ANSWERS[item.attrib["most-plausible-alternative"]]
            questions.append(Question(context, [texts["a1"], texts["a2"]], answer))
    except (ElementTree.ParseError, KeyError) as error:
        raise InputError(f"{path} is not COPA's XML ({type(error).__name__}: {error}). Download it again.") from error
    if not questions:
        raise InputError(f"{path} has no <item>, so it is not COPA's XML. Download it again.")
    return questions


READERS: dict[str, Callable[[Path], list[Question]]] = {"story-cloze": read_story_cloze, "copa": read_copa}


def accuracy(model_name: str, questions: list[Question]) -> float:
    model, tokenizer = load_language_model(model_name)
    correct_count = 0
    for question in questions:
        scores = score(model, tokenizer, question.options, context=question.context)
        means = [item.logprob / item.tokens if item.tokens else float("-inf") for item in scores]
        correct_count += means.index(max(means)) == question.answer
    return correct_count / len(questions)
