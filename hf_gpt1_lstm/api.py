"""The public functions, and the only module that the commands and the demo call. Importing it registers the models."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.data.files import path_exists
from hf_gpt1_lstm.data.nbest import open_nbest_lists
from hf_gpt1_lstm.data.readers import TABLE_READERS
from hf_gpt1_lstm.data.readers.arrow import parse_hub_name
from hf_gpt1_lstm.data.readers.directories import parse_selector
from hf_gpt1_lstm.data.readers.rows import Data
from hf_gpt1_lstm.data.sources import Columns, DataSource, read_text_rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference import rescoring, scoring
from hf_gpt1_lstm.inference.generation import generate_continuation
from hf_gpt1_lstm.inference.inspection import Inspection, Pooling, compute_inspection
from hf_gpt1_lstm.inference.results import EvaluationReport, Predictions, Scores
from hf_gpt1_lstm.inference.scores import Score
from hf_gpt1_lstm.inference.transcript_formats import TranscriptEncoder
from hf_gpt1_lstm.integrations.auto import register_auto_classes
from hf_gpt1_lstm.integrations.pipelines import register_pipelines
from hf_gpt1_lstm.loading.model_names import apply_revision, match_hub_id
from hf_gpt1_lstm.loading.pretrained import get_data_format
from hf_gpt1_lstm.plots.activations import save_plots
from hf_gpt1_lstm.plots.confusion import draw_confusion_matrix
from hf_gpt1_lstm.tasks import registry
from hf_gpt1_lstm.tasks.lm import LanguageModeling
from hf_gpt1_lstm.tasks.registry import ModelName, ModelOrName, Precision, load_language_model, load_task_model
from hf_gpt1_lstm.training.initialization import write_initial_checkpoint
from hf_gpt1_lstm.training.run import Run, TrainingInputs, push_after_training, run_training
from hf_gpt1_lstm.utils.global_state import use_eval_mode

# isort: split
# Re-exported for the commands and the demo.
from hf_gpt1_lstm.data.readers.directories import walk_directories  # noqa: F401
from hf_gpt1_lstm.data.readers.images import ImageSource  # noqa: F401
from hf_gpt1_lstm.data.readers.rows import merge_result  # noqa: F401
from hf_gpt1_lstm.data.writers import format_json_line, is_table_path, write_records  # noqa: F401
from hf_gpt1_lstm.exporters.formats import export  # noqa: F401
from hf_gpt1_lstm.hub.push import push, push_repositories  # noqa: F401
from hf_gpt1_lstm.inference.generation import DEFAULT_NEW_TOKENS, decode_continuation, encode_prompt  # noqa: F401
from hf_gpt1_lstm.inference.results import flatten_prediction  # noqa: F401
from hf_gpt1_lstm.inference.score_tables import SPAN_FIELDS, flatten_scores  # noqa: F401
from hf_gpt1_lstm.loading.model_names import pin_model_name  # noqa: F401
from hf_gpt1_lstm.tasks.base import Task  # noqa: F401
from hf_gpt1_lstm.tasks.registry import get_task, get_task_for_model  # noqa: F401
from hf_gpt1_lstm.training.distributed import is_main_process  # noqa: F401
from hf_gpt1_lstm.utils import markup  # noqa: F401
from hf_gpt1_lstm.utils.devices import tune_allocator  # noqa: F401
from hf_gpt1_lstm.utils.files import compute_digest  # noqa: F401
from hf_gpt1_lstm.utils.messages import format_argument
from hf_gpt1_lstm.utils.report_tables import format_interval, iter_tables, split_report  # noqa: F401

register_auto_classes()
register_pipelines()

type Texts = Data | DataSource | Iterable[str]

DATA_SUFFIXES = "|".join(map(re.escape, [*TABLE_READERS, ".txt", ".md", ".xls", ".gz"]))
# A string that starts like a path, or ends like a data file with an optional @SHEET.
PATH_PATTERN = re.compile(rf"(\.\.?|~|[a-z]:|hf:/)?[/\\]\S+|.*({DATA_SUFFIXES})(@.+)?", re.IGNORECASE)


def train(
    task: str,
    train: Data,
    out: ModelName,
    valid: Data | None = None,
    model: ModelName | None = None,
    *,
    teacher: ModelName | None = None,
    unlabeled_data: Data | None = None,
    revision: str | None = None,
    recipe: ModelName | None = None,
    columns: Columns | None = None,
    encoding: str = "utf-8",
    overwrite: bool = False,
    push: str | None = None,  # noqa: F811
    public: bool = False,
    **settings: Any,
) -> Run:
    """Train a model for `task` and save the best checkpoint in `out`. An unfinished `out` is resumed.

    Args:
        train, valid: a file, a directory, a Hub dataset, a `Dataset` or a list. Without `valid`, a seeded
            fraction of `train` is held out, except from a small labeled file.
        model: a directory or Hub id to start from, or "lstm", "gru", "rnn" or "gpt1" to train from scratch.
        teacher: a trained classifier to distill into `model`, which is then "lstm" by default.
        unlabeled_data: more inputs for the teacher to label.
        revision: a branch, tag or commit of `model` or `teacher` if that is a Hub id, or else of the Hub datasets.
        recipe: the name or the file of a recipe, whose settings replace the defaults.
        columns: the column or columns for each field, by name or by position from 1.
        push: a Hub repository to publish the model in. It is private unless `public`.
        settings: the fields of `TrainingConfig`, and of the model's config.
    """
    inputs = build_training_inputs(train, valid, unlabeled_data, model, teacher, revision, columns, encoding)
    with push_after_training(out, push, public) as check:
        return run_training(registry.get_task(task), inputs, out, recipe, overwrite, settings, check)


def build_training_inputs(
    train: Data,
    valid: Data | None,
    unlabeled: Data | None,
    model: ModelName | None,
    teacher: ModelName | None,
    revision: str | None,
    columns: Columns | None,
    encoding: str,
) -> TrainingInputs:
    """`columns` does not apply to `unlabeled`, which may be plain text. A table needs the training data's columns."""
    if match_hub_id(model):
        model, train, valid, unlabeled = apply_revision(revision, model, train, valid, unlabeled)
    else:
        teacher, train, valid, unlabeled = apply_revision(revision, teacher, train, valid, unlabeled)
    valid_source = None if valid is None else DataSource(valid, columns, encoding)
    unlabeled_source = None if unlabeled is None else DataSource(unlabeled, None, encoding)
    return TrainingInputs(DataSource(train, columns, encoding), valid_source, unlabeled_source, model, teacher)


def create_checkpoint(
    task: str,
    out: ModelName,
    model: ModelName | None = None,
    data: Data | None = None,
    *,
    recipe: ModelName | None = None,
    columns: Columns | None = None,
    revision: str | None = None,
    encoding: str = "utf-8",
    **settings: Any,
) -> Path:
    """Save what `train` would start from, without a task head's weights, for the Auto classes and `Trainer`.

    Args:
        out: a new or empty directory, which is returned.
        data: the task's examples or plain text, to learn a vocabulary from. A pretrained vocabulary needs none.
        model, recipe, columns, revision, settings: as for `train`.
    """
    model, data = apply_revision(revision, model, data)
    source = None if data is None else DataSource(data, columns, encoding)
    return write_initial_checkpoint(registry.get_task(task), source, out, model, recipe, settings)


def evaluate(
    model: ModelOrName,
    data: Data,
    *,
    revision: str | None = None,
    columns: Columns | None = None,
    encoding: str = "utf-8",
    label_base: int | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    precision: Precision | None = None,
    group_by: str | None = None,
    plots: ModelName | None = None,
    plot_format: str = "png",
    **options: Any,
) -> EvaluationReport:
    """The task's metrics on `data`. The task, labels and columns come from the model's config.

    A labeled task adds details, such as `per_class`. `plots` is a directory in which to draw the confusion matrix.
    A language model gets `accuracy` on the columns `sentence_good` and `sentence_bad`, and otherwise `perplexity`.
    `group_by` names a column, and adds `groups`: the result for each of its values.
    `options` are the fields of `InferenceConfig`, such as `batch_size` and `beams`.
    """
    model, data = apply_revision(revision, model, data)
    task, loaded_model, tokenizer = load_task_model(model, tokenizer, device, precision)
    with use_eval_mode(loaded_model):
        source = DataSource(data, columns, encoding, label_base, group_by=group_by)
        report = task.evaluate(loaded_model, tokenizer, source, registry.build_inference_config(task, options))
    if plots is not None:
        draw_confusion_matrix(report, plots, plot_format)
    return EvaluationReport(report)


def predict(
    model: ModelOrName,
    data: Data,
    *,
    revision: str | None = None,
    columns: Columns | None = None,
    encoding: str = "utf-8",
    tokenizer: Any = None,
    device: str | None = None,
    precision: Precision | None = None,
    keep_columns: bool = True,
    **options: Any,
) -> Predictions:
    """One record for each row of `data`, in order: the row's columns, if `keep_columns`, and `prediction`.

    `options` are as for `evaluate`.
    """
    model, data = apply_revision(revision, model, data)
    task, loaded_model, tokenizer = load_task_model(model, tokenizer, device, precision)
    with use_eval_mode(loaded_model):
        source = DataSource(data, columns, encoding, keep_columns=keep_columns)
        inference = registry.build_inference_config(task, options)
        return Predictions(task.predict(loaded_model, tokenizer, source, inference))


def load_model(
    name: ModelName, *, revision: str | None = None, device: str | None = None, precision: Precision | None = None
) -> PreTrainedModel:
    """A model for any task, ready for inference. It holds its tokenizer, and no longer depends on its directory."""
    return load_task_model(name, device=device, precision=precision, revision=revision)[1]


def iter_scores(
    model: ModelOrName, tokenizer: TokenizersBackend | None, texts: Texts, **options: Any
) -> Iterator[Score]:
    """One `Score` for each text, in order, in bounded memory.

    Args:
        tokenizer: None for the one that was saved with the model.
        texts: any data that `predict` takes. A string that is not a path is one text.
        options: `revision`, `columns`, `encoding`, `device` and `precision` as for `predict`, and the options of
            `scoring.iter_scores`: `context`, `end`, `per`, `document_columns`, `top_k`, `word_boundary`, `batch_size`.
    """
    return _run_scorer(scoring.iter_scores, model, tokenizer, texts, **options)


def score(model: ModelOrName, tokenizer: TokenizersBackend | None, texts: Texts, **options: Any) -> Scores:
    """`iter_scores` as a list."""
    return Scores(iter_scores(model, tokenizer, texts, **options))


def rank(model: ModelOrName, tokenizer: TokenizersBackend | None, candidates: Texts, **options: Any) -> Scores:
    """The scores of `candidates` as complete texts, the most probable first. `options` are as for `iter_scores`."""
    return Scores(_run_scorer(scoring.rank, model, tokenizer, candidates, **options))


def _run_scorer[Result](
    scorer: Callable[..., Result],
    model: ModelOrName,
    tokenizer: TokenizersBackend | None,
    texts: Texts,
    *,
    revision: str | None = None,
    columns: Columns | None = None,
    encoding: str = "utf-8",
    device: str | None = None,
    precision: Precision | None = None,
    **options: Any,
) -> Result:
    model, texts = apply_revision(revision, model, texts)
    if not isinstance(texts, DataSource):
        texts = DataSource([texts] if isinstance(texts, str) and not _is_path(texts) else texts, columns, encoding)
    loaded_model, tokenizer = load_language_model(model, tokenizer=tokenizer, device=device, precision=precision)
    rows = read_text_rows(texts, get_data_format(loaded_model.config).get("columns"), options.get("document_columns"))
    return scorer(loaded_model, tokenizer, rows, **options)


def _is_path(text: str) -> bool:
    """Whether a string names data. Raise `InputError` where it could be either a name or a text to score."""
    remedy = "To score it as text, pass a list."
    if path_exists(parse_selector(text)[0]):
        if re.fullmatch(r"[^./\\]+", text):
            raise InputError(f"{text!r} is both a text and a path. To read it, pass './{text}'. {remedy}")
        return True
    if parse_hub_name(text):
        return True
    if PATH_PATTERN.fullmatch(text) or ("/" in text and path_exists(text.partition("/")[0])):
        raise InputError(f"There is no file or directory {text[:300]!r}. {remedy}")
    return False


def rescore_nbest(
    model: ModelOrName,
    nbest: Data,
    tuning_data: Data | None = None,
    lm_weight: float | None = None,
    word_bonus: float | None = None,
    *,
    output: ModelName | None = None,
    overwrite: bool = False,
    **options: Any,
) -> rescoring.RescoredUtterances:
    """Each utterance's best hypothesis under a language model, and `metrics`: the weights and the error rates.

    Args:
        nbest: a table of `id`, `text`, `score` and optionally `reference`, or `DIRECTORY[,REFERENCES]` in ESPnet's
            or Kaldi's layout.
        tuning_data: n-best lists with references, on which to tune each weight that is None.
        lm_weight, word_bonus: of the model's log-probability and of the word count. Untuned, they are 0.5 and 0.
        output: a file to write the records to as well. It must be new, unless `overwrite`.
        options: `context`, which is whether to read the previous utterances (by default, if they help to predict the
            text), and `revision`, `columns`, `encoding`, `tokenizer`, `device`, `precision` and `batch_size`.
    """
    if output is not None and not overwrite and path_exists(output):
        raise InputError(f"output={str(output)!r} exists. Name another file, or pass overwrite=True.")
    records = rescoring.RescoredUtterances()
    records.metrics = {}
    stream = iter_rescored(model, nbest, records.metrics.update, tuning_data, lm_weight, word_bonus, **options)

    def collect_records() -> Iterator[dict[str, Any]]:
        for record in stream:
            records.append(record)
            yield record

    if output is None:
        records.extend(stream)
    else:  # the file is opened first, so that an invalid path fails before the computation
        write_records(collect_records(), output)
    return records


def iter_rescored(
    model: ModelOrName,
    nbest: Data,
    report_metrics: Callable[[dict[str, Any]], None],
    tuning_data: Data | None = None,
    lm_weight: float | None = None,
    word_bonus: float | None = None,
    *,
    context: bool | None = None,
    revision: str | None = None,
    columns: Columns | None = None,
    encoding: str = "utf-8",
    tokenizer: TokenizersBackend | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    batch_size: int | None = None,
) -> Iterator[dict[str, Any]]:
    """The records of `rescore_nbest` in bounded memory. `report_metrics` is called after the last."""
    options = rescoring.RescoringOptions(lm_weight, word_bonus, context, batch_size)
    model, nbest, tuning_data = apply_revision(revision, model, nbest, tuning_data)
    with ExitStack() as stack:
        lists, tuning_lists = stack.enter_context(open_nbest_lists(DataSource(nbest, columns, encoding))), None
        if tuning_data is not None:
            source = DataSource(tuning_data, columns, encoding)
            tuning_lists = stack.enter_context(open_nbest_lists(source, for_tuning=True))
        loaded_model, tokenizer = load_language_model(model, tokenizer=tokenizer, device=device, precision=precision)
        encoder = TranscriptEncoder(loaded_model, tokenizer, batch_size)
        yield from rescoring.iter_rescored(encoder, lists, tuning_lists, options, report_metrics)


def inspect_model(
    model: ModelOrName,
    text: str,
    *,
    pooling: Pooling = "mean",
    plots: ModelName | None = None,
    plot_format: str | None = None,
    plot_layer: int | None = None,
    plot_tokens: slice | None = None,
    revision: str | None = None,
    tokenizer: TokenizersBackend | None = None,
    device: str | None = None,
) -> Inspection:
    """Each layer's hidden states for `text`, with a recurrent model's gates or a transformer's attention.

    Args:
        pooling: how the states of a word's tokens give the word's.
        plots: a directory in which to draw them: every layer and position, or `plot_layer` and `plot_tokens`.
        plot_format: "png" or "svg". By default PNG, unless no installed font covers `text`.
    """
    if plots is None and (plot_format, plot_layer, plot_tokens) != (None, None, None):
        raise InputError(f"The plot options need a directory. Set {format_argument('plots')}.")
    task, loaded_model, tokenizer = load_task_model(model, tokenizer, device, revision=revision)
    inspection = compute_inspection(loaded_model, tokenizer, text, isinstance(task, LanguageModeling), pooling)
    if plots is not None:
        save_plots(inspection, plots, plot_format, plot_layer, plot_tokens)
    return inspection


def generate(
    model: ModelOrName,
    prompt: str,
    *,
    revision: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    beams: int | None = None,
    seed: int | None = None,
    tokenizer: TokenizersBackend | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    **options: Any,
) -> str | list[str]:
    """The prompt and its continuation: by default, greedy decoding with a penalty on repeated phrases.

    Args:
        temperature: 0 is exact greedy decoding, and above 0 samples.
        options: those of transformers' `generate`, such as `repetition_penalty` and `stop_strings`. `top_k` and
            `top_p` imply sampling. `num_return_sequences` above 1 gives a list of samples, or of the best `beams`.
    """
    (model,) = apply_revision(revision, model)
    loaded_model, tokenizer = load_language_model(model, tokenizer=tokenizer, device=device, precision=precision)
    return generate_continuation(loaded_model, tokenizer, prompt, max_new_tokens, temperature, beams, seed, options)
