import subprocess
import sys

SCRIPT = """
import logging, sys, warnings
import hf_gpt1_lstm.tokenization.encoding

def get_state():
    return [logging.getLogger(name).level for name in ("", "datasets", "evaluate")], [*warnings.filters]

logging.getLogger("evaluate").setLevel(logging.DEBUG)
expected = get_state()
from hf_gpt1_lstm.metrics import compute_metric
from hf_gpt1_lstm.metrics.generation import Rouge, TranslationQuality

assert compute_metric(TranslationQuality, ["a b c d"], [["a b c d"]])["chrf"] == 100
assert not {"nltk", "rouge_score"} & sys.modules.keys()
assert compute_metric(Rouge, ["a b"], [["a b"]])["rouge1"] == 100
assert get_state() == expected
"""


def test_metrics_defer_rouge_import_and_preserve_logger_levels_and_warning_filters():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)  # only a new process runs the imports
