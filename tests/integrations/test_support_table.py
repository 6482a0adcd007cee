"""Every check mark in docs/integrations.md names a test that covers that class."""

import re
import runpy
from functools import cache
from pathlib import Path

import pytest
from ecosystem import STORED, build_case
from tiny_images import image

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.integrations.auto import AUTO_CLASS_BY_MODEL
from hf_gpt1_lstm.tasks.registry import load_task_model

TESTS = Path(__file__).parents[1]
LINES = (TESTS.parent / "docs/integrations.md").read_text(encoding="utf-8").split("\n\n")[2].splitlines()
HEADER, _, *ROWS = ([re.sub(r"\(.*\)|[`\[\]]", "", cell).strip() for cell in line.split("|")[1:-1]] for line in LINES)
SUPPORTED_CELLS = [(row[0], column) for row in ROWS for column, cell in zip(HEADER, row, strict=True) if cell == "✓"]

TRAINER, PEFT, EVALUATORS = (f"integrations/test_{name}.py" for name in ("trainer", "peft", "evaluators"))
PIPELINES, EXPORT = "integrations/test_pipelines.py", "exporters/test_onnx.py"
# For each column, a file and its test for each ending of a class's name.
COVERED_BY = {
    "Trainer": (TRAINER, {"": "test_trainer_learns_evaluates_resumes_and_loads_best_model"}),
    "Packed batches": (TRAINER, {"": "test_packed_batches_match_padded_batches"}),
    "pipeline": (
        PIPELINES,
        {
            "Model": "test_feature_extraction",
            "CausalLM": "test_text_generation_matches_generate",
            "SequenceClassification": "test_text_classification",
            "MultipleChoice": "test_multiple_choice",
            "TokenClassification": "test_token_classification",
            "Seq2SeqForConditionalGeneration": "test_summarization_pipeline_accepts_seq2seq",
            "CaptionerForConditionalGeneration": "test_image_text_to_text",
        },
    ),
    "LoRA": (PEFT, {"": "test_default_adapter_trains_and_reloads"}),
    "evaluate": (
        EVALUATORS,
        {
            "SequenceClassification": "test_evaluator_supports_classifiers",
            "TokenClassification": "test_evaluator_supports_taggers",
        },
    ),
    "lm-eval": (EVALUATORS, {"": "test_lm_evaluation_harness"}),
    "minicons": (EVALUATORS, {"": "test_minicons"}),
    "Hub": ("hub/test_remote_code.py", {"": "test_remote_code_matches_package_for_every_auto_class"}),
    "ONNX": (
        EXPORT,
        {
            "CausalLM": "test_language_model_graph_continues_from_state",
            "SequenceClassification": "test_classifier_graph_handles_padded_batches",
            "MultipleChoice": "test_multiple_choice_graph_ignores_masked_options",
            "TokenClassification": "test_tagger_graph_reads_twice_across_padding",
        },
    ),
    "Demo": ("integrations/test_support_table.py", {"": "test_demo_renders_model_output"}),
}


@cache
def load_test_module(file):
    return runpy.run_path(str(TESTS / file))


def test_table_lists_every_model_class():
    assert {row[0] for row in ROWS} == {model_class.__name__ for model_class in AUTO_CLASS_BY_MODEL}


@pytest.mark.parametrize(("name", "column"), SUPPORTED_CELLS)
def test_every_supported_cell_has_test(name, column):
    file, by_ending = COVERED_BY[column]
    if name == "GPT1ForConditionalGeneration":
        file, by_ending = "integrations/test_task_guides.py", {"": "test_guides_run_as_remote_code"}
    (test,) = (load_test_module(file)[test] for ending, test in by_ending.items() if name.endswith(ending))
    # A test that is run for several classes or families must be run for this one.
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize" and {"name", "family"} & set(re.findall(r"\w+", str(mark.args[0]))):
            values = [value[0] if isinstance(value, tuple) else value for value in mark.args[1]]
            assert {name, name[:4], name[:4].lower()} & set(values)


@pytest.mark.parametrize("name", [name for name, column in SUPPORTED_CELLS if column == "Demo"])
def test_demo_renders_model_output(name, tmp_path):
    from hf_gpt1_lstm.demo.views import LoadedModel, build_views

    if name.endswith("Generation"):
        directory = STORED / ("captioning-resnet" if "Captioner" in name else "translation-lstm")
        task, model, tokenizer = load_task_model(directory)
        image("red").save(tmp_path / "red.png")
        field_values = [str(tmp_path / "red.png") if "Captioner" in name else "the soup was dull"]
    else:
        case = build_case(name)
        task, model, tokenizer = load_task_model(case.model, case.tokenizer)
        field_values = ["a b", "c\nd e"] if "Choice" in name else ["a b c"]
    [html] = build_views(LoadedModel(task, model, tokenizer))[0].render(*field_values)

    if name.endswith("CausalLM"):
        expected = [f"{span.surprisal:.1f}" for span in ours.score(model, tokenizer, field_values, per="word")[0].spans]
    else:
        row = (field_values[0], field_values[1].splitlines()) if "Choice" in name else field_values[0]
        (record,) = ours.predict(model, [row], tokenizer=tokenizer)
        probabilities, prediction = record.get("probabilities", ()), record["prediction"]
        expected = [
            f"{probability:.1%}"
            for probability in (probabilities.values() if isinstance(probabilities, dict) else probabilities)
        ]
        expected = expected or (prediction if isinstance(prediction, list) else [prediction])
    assert all(text in html for text in expected) and any(expected)
