"""The commands: their arguments, and the function of `api` that each calls."""

import re
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from hf_gpt1_lstm.cli import api, display, load_api
from hf_gpt1_lstm.errors import InputError

# From file names, since importing the task registry would load PyTorch.
PACKAGE_DIRECTORY = Path(__file__).parents[1]
TASK_MODULES = {path.stem for path in PACKAGE_DIRECTORY.glob("tasks/*.py")} - {"__init__", "base", "registry"}
TASK_NAMES = sorted(name.replace("_", "-") for name in TASK_MODULES)
RECIPE_NAMES = sorted(path.stem for path in PACKAGE_DIRECTORY.glob("training/recipes/*.toml"))
COMMAND_ONLY_PARAMETERS = ("texts", "output", "overwrite", "as_json")

Model = Annotated[str, Argument(metavar="MODEL", help="A directory or a Hub id.")]
DATA_HELP = "A file (FILE@NAME for a sheet or split), a directory, - for standard input, or hf://datasets/OWNER/NAME."
NBEST_HELP = "A table of id, text, score and reference, or DIRECTORY[,REFERENCES] in ESPnet's or Kaldi's layout."
Data = Annotated[str | None, Argument(metavar="DATA", help=DATA_HELP)]
Texts = Annotated[list[str] | None, Option("--text", help="Text to use instead of DATA. May be repeated.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=NAME[,NAME...]", help="The columns for a field, by name or by position from 1."),
]
Encoding = Annotated[str, Option(help="The encoding of text files.")]
Json = Annotated[bool, Option("--json", help="Print JSON lines, and nothing else, on standard output.")]
Output = Annotated[Path | None, Option(help="Write to this .csv, .tsv, .json or .jsonl file.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Let --output replace a file that this command did not write.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. By default, the fastest available.")]
Precision = Annotated[Literal["fp32", "bf16", "int8"], Option(help="bf16 and int8 are faster, and less exact.")]
Beams = Annotated[int | None, Option(min=1, help="The width of the beam search. By default, the model's own.")]
LengthPenalty = Annotated[float | None, Option(help="A beam's score is its log-probability over length to this power.")]
BatchSize = Annotated[int | None, Option(min=1, help="The maximum rows in a batch. It changes no result.")]
PlotFormat = Annotated[Literal["png", "svg"], Option(help="The format of --plots.")]
Revision = Annotated[
    str | None, Option(help="A branch, tag or commit: of the model if it is on the Hub, and otherwise of the Hub data.")
]
TaskName = Annotated[str, Argument(metavar="TASK", help=f"One of: {', '.join(TASK_NAMES)}.")]
InitialModel = Annotated[
    str | None, Option(metavar="NAME", help="A directory or Hub id; lstm, gru, rnn or gpt1 starts from scratch.")
]
Recipe = Annotated[str | None, Option(metavar="NAME|FILE", help=f"One of {', '.join(RECIPE_NAMES)}, or a file.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting, or a field of the model's config.")
]
Public = Annotated[bool, Option("--public", help="Create a public repository. The default is private.")]


def train(
    task: TaskName,
    train: Annotated[str, Option(metavar="DATA", help=DATA_HELP)],
    out: Annotated[Path, Option(metavar="DIR", help="The output directory. An unfinished run there is resumed.")],
    valid: Annotated[
        str | None, Option(metavar="DATA", help="By default, part of a large --train is held out.")
    ] = None,
    model: InitialModel = None,
    recipe: Recipe = None,
    settings: Settings = None,
    revision: Revision = None,
    columns: Columns = None,
    encoding: Encoding = "utf-8",
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="A trained classifier to distill into --model, by default lstm.")
    ] = None,
    unlabeled_data: Annotated[str | None, Option(metavar="DATA", help="More texts for --teacher to label.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a finished run in --out.")] = False,
    push: Annotated[str | None, Option(metavar="REPO_ID", help="Publish the model on the Hub afterwards.")] = None,
    public: Public = False,
    as_json: Json = False,
) -> None:
    """Train a model for a task, or resume its training.

    The checkpoint that does best on the validation data is kept. A setting is changed as in --set epochs=5, --set
    max_minutes=10, --set batch_size=16 or --set learning_rate=1e-4; docs/training.md lists them all.
    """
    column_names, overrides = parse_columns(columns), _parse_settings("train", api.train, settings)
    inputs = api.build_training_inputs(train, valid, unlabeled_data, model, teacher, revision, column_names, encoding)
    # The steps of `api.train`, with the metrics printed before the push, which may fail.
    with api.push_after_training(out, push, public) as check:
        run = api.run_training(api.get_task(task), inputs, out, recipe, overwrite, overrides, check)
        if api.is_main_process():
            split = "training" if run.validates_on_training_data else "validation"
            print(f"Saved the model of step {run.best_step} in {out}. On the {split} data:", file=sys.stderr)
            display.show_metrics(run.metrics | run.details, as_json, with_tables=False)


def init(
    task: TaskName,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory.")],
    model: InitialModel = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="To learn a vocabulary from.")] = None,
    recipe: Recipe = None,
    settings: Settings = None,
    revision: Revision = None,
    columns: Columns = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Save a starting checkpoint for Trainer.

    It is what train would start from, without a task head's weights. transformers' Auto classes load it.
    """
    overrides: dict[str, Any] = _parse_settings("init", api.create_checkpoint, settings)
    options: dict[str, Any] = {"recipe": recipe, "revision": revision, "columns": parse_columns(columns)}
    directory = api.create_checkpoint(task, out, model, data, encoding=encoding, **options, **overrides)
    print(f"Saved a starting checkpoint for {task} in {directory}.", file=sys.stderr)


def evaluate(
    invocation: Context,
    model: Model,
    data: Annotated[str, Argument(metavar="DATA", help=DATA_HELP)],
    columns: Columns = None,
    label_base: Annotated[int | None, Option(min=0, help="The first option's number, if not as in training.")] = None,
    group_by: Annotated[str | None, Option(metavar="COLUMN", help="Also measure each value of this column.")] = None,
    plots: Annotated[Path | None, Option(metavar="DIR", help="Plot the confusion matrix in this directory.")] = None,
    plot_format: PlotFormat = "png",
    beams: Beams = None,
    length_penalty: LengthPenalty = None,
    encoding: Encoding = "utf-8",
    revision: Revision = None,
    precision: Precision = "fp32",
    device: Device = None,
    batch_size: BatchSize = None,
    as_json: Json = False,
) -> None:
    """Measure a model with its task's metrics.

    DATA holds the labels, as in training. For a language model it is plain text, or minimal pairs in the columns
    sentence_good and sentence_bad.
    """
    display.show_metrics(api.evaluate(**_get_api_arguments(invocation)), as_json)


def predict(
    invocation: Context,
    model: Model,
    data: Data = None,
    texts: Texts = None,
    beams: Beams = None,
    length_penalty: LengthPenalty = None,
    n_best: Annotated[int, Option(min=1, help="Return this many hypotheses, with their scores.")] = 1,
    alignment: Annotated[bool, Option("--alignment", help="Return the attention weights, as JSON.")] = False,
    plots: Annotated[Path | None, Option(metavar="DIR", help="Plot each row's attention in this directory.")] = None,
    plot_format: PlotFormat = "png",
    columns: Columns = None,
    encoding: Encoding = "utf-8",
    output: Output = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    precision: Precision = "fp32",
    device: Device = None,
    batch_size: BatchSize = None,
    as_json: Json = False,
) -> None:
    """Label, tag, translate, summarize or caption each row.

    For a pair, pass --text twice; for multiple choice, the context and then each option.
    """
    _require_data_or_texts(data, texts)
    as_json = as_json or alignment
    model, data = api.apply_revision(revision, model, data)
    model = api.pin_model_name(model)
    rows = data or api.get_task_for_model(model).build_rows_from_texts(texts or [])
    keep_columns = as_json or output is not None or Path(data or "-").expanduser().is_dir()
    arguments = _get_api_arguments(invocation, model=model, data=rows, revision=None, keep_columns=keep_columns)
    compute_records = partial(api.predict, **arguments)
    with display.guard_output("predict", model, data, output, overwrite):
        display.show_predictions(display.iterate_lazily(compute_records), as_json, output)


def score(
    model: Model,
    data: Data = None,
    texts: Texts = None,
    per: Annotated[
        Literal["word", "token", "region"] | None, Option(help="Return the surprisal of each word, token or row.")
    ] = None,
    document_columns: Annotated[
        list[str] | None,
        Option(metavar="COLUMN[,COLUMN]", help="Score consecutive rows with equal values here as one text."),
    ] = None,
    top_k: Annotated[int | None, Option(min=1, metavar="K", help="Also return the K most probable tokens.")] = None,
    word_boundary: Annotated[bool, Option(help="A word's probability includes that the word ends there.")] = True,
    context: Annotated[str, Option(help="Text that comes before each line. It is not scored.")] = "",
    end: Annotated[bool | None, Option(help="Also score the end of each line. The default with --rank.")] = None,
    ranked: Annotated[bool, Option("--rank", help="Put the most probable line first.")] = False,
    columns: Columns = None,
    encoding: Encoding = "utf-8",
    output: Output = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    precision: Precision = "fp32",
    device: Device = None,
    batch_size: BatchSize = None,
    as_json: Json = False,
) -> None:
    """Compute each line's log-probability under a language model."""
    _require_data_or_texts(data, texts)
    model, data = api.apply_revision(revision, model, data)
    per = per or ("region" if document_columns or top_k else None)
    is_colored = sys.stdout.isatty() and not as_json and output is None
    compute_scores = partial(
        api.rank if ranked else api.iter_scores,
        model,
        None,
        api.DataSource(texts or data or "", parse_columns(columns), encoding),
        device=device,
        precision=precision,
        context=context,
        end=end,
        per="word" if is_colored and per in (None, "region") else per,
        document_columns=",".join(document_columns) if document_columns else None,
        top_k=top_k,
        word_boundary=word_boundary,
        batch_size=batch_size,
    )
    with display.guard_output("score", model, data, output, overwrite):
        display.show_scores(display.iterate_lazily(compute_scores), as_json, output, per, top_k)


def rescore(
    invocation: Context,
    model: Model,
    nbest: Annotated[str, Argument(metavar="NBEST", help=NBEST_HELP)],
    tuning_data: Annotated[
        str | None, Option(metavar="NBEST", help="Lists with references, to tune the weights that are not set.")
    ] = None,
    lm_weight: Annotated[float | None, Option(metavar="W", help="Of the log-probability. Untuned, 0.5.")] = None,
    word_bonus: Annotated[float | None, Option(metavar="B", help="Added for each word. Untuned, 0.")] = None,
    context: Annotated[
        bool | None, Option(help="Read the previous utterances first. By default, if they help to predict the text.")
    ] = None,
    columns: Columns = None,
    encoding: Encoding = "utf-8",
    output: Output = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    precision: Precision = "fp32",
    device: Device = None,
    batch_size: BatchSize = None,
    as_json: Json = False,
) -> None:
    """Select the best hypothesis of each n-best list.

    With references, the word error rate before, after and of the oracle follows: on standard error, unless --output
    is set. Chinese gets the character error rate.
    """
    metrics: dict[str, Any] = {}
    records = api.iter_rescored(**_get_api_arguments(invocation), report_metrics=metrics.update)
    guard = partial(display.guard_output, "rescore", model, output=output, overwrite=overwrite)
    with guard(tuning_data), guard(nbest):
        display.show_transcripts(records, as_json, output)
    with redirect_stdout(sys.stderr if output is None else sys.stdout):
        text_format = metrics.pop("text_format")
        display.show_metrics(metrics | ({"text_format": text_format} if as_json else {}), as_json)


def generate(
    invocation: Context,
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_new_tokens: Annotated[int | None, Option(min=1, help="By default 64, or as many as fit.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 is exact greedy decoding; above 0 samples.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many tokens: by default 50, and 0 for all.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the fewest tokens that have this probability.")] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, it lowers the logit of every token that has occurred.")
    ] = None,
    stop_strings: Annotated[
        list[str] | None,
        Option("--stop-strings", "--stop", help="End after this text, in which \\n is a line break. May be repeated."),
    ] = None,
    num_return_sequences: Annotated[
        int, Option("--num-return-sequences", "--samples", min=1, help="The number of samples, or of best beams.")
    ] = 1,
    beams: Annotated[int, Option(min=1, help="The width of a beam search.")] = 1,
    seed: Annotated[int | None, Option(help="Makes sampling reproducible.")] = None,
    revision: Revision = None,
    precision: Precision = "fp32",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt with a language model.

    The default takes the most probable token, after a penalty on repeated phrases. --top-k, --top-p and --samples
    sample, at a temperature of 1 unless it is set.
    """
    stop_strings = [text.replace("\\n", "\n") for text in stop_strings or ()]
    texts = api.generate(**_get_api_arguments(invocation, stop_strings=stop_strings))
    for number, text in enumerate([texts] if isinstance(texts, str) else texts, 1):
        if as_json:
            display.print_json({"prompt": prompt, "text": text})
        else:  # a text may have several lines
            header = f"--- {number} ---\n" if num_return_sequences > 1 else ""
            print(header + display.escape_control_characters(text, keep="\n\t"))


def inspect(
    invocation: Context,
    model: Model,
    text: Annotated[str, Argument(metavar="TEXT", help="The text for the model to read.")],
    pooling: Annotated[Literal["mean", "first", "last"], Option(help="How a word's tokens give its state.")] = "mean",
    plots: Annotated[Path | None, Option(metavar="DIR", help="Plot each layer in this directory.")] = None,
    plot_format: Annotated[
        Literal["png", "svg"] | None, Option(help="By default png, or svg if no installed font covers TEXT.")
    ] = None,
    plot_layer: Annotated[int | None, Option(help="Plot only this layer. 0 is the embeddings.")] = None,
    plot_tokens: Annotated[str | None, Option(metavar="START:STOP", help="Plot only these positions.")] = None,
    output: Annotated[Path | None, Option(help="Write the arrays to this .npz file.")] = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Show a model's hidden states, gates and attention for a text."""
    if output is not None and output.suffix.lower() != ".npz":
        raise InputError(f"--output {output} must be an .npz file. For JSON, use --json.")
    if plot_tokens is not None and not re.fullmatch(r"(-?\d+)?:(-?\d+)?", plot_tokens):
        raise InputError(f"--plot-tokens is {plot_tokens!r}, but must be START:STOP, such as 100:130.")
    positions = plot_tokens and slice(*(int(bound) if bound else None for bound in plot_tokens.split(":")))
    with display.guard_output("inspect", model, None, output, overwrite):
        inspection = api.inspect_model(**_get_api_arguments(invocation, plot_tokens=positions))
        if output is not None:
            inspection.save_arrays(output)
    if as_json:
        display.print_json(inspection.to_dict())
    else:
        display.show_inspection(inspection)


def push(
    model: Model,
    repo_id: Annotated[str, Argument(metavar="REPO_ID", help="On the Hub: owner/name.")],
    public: Public = False,
    space: Annotated[
        str | None, Option(metavar="SPACE_ID", help="Also publish the demo page as this Gradio Space.")
    ] = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Publish a model on the Hugging Face Hub.

    Its tokenizer, code and card go with it. Log in first with `hf auth login`, or set HF_TOKEN.
    """
    urls = api.push_repositories(model, repo_id, public, space, revision)
    if as_json:
        display.print_json(urls)
    else:
        print(*urls.values(), sep="\n")


def export(
    invocation: Context,
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="A directory for the model and its tokenizer, or a .onnx file.")],
    format: Annotated[
        Literal["onnx", "openai-gpt"], Option(help="openai-gpt is transformers' own class for a GPT-1 language model.")
    ] = "onnx",
    precision: Annotated[Literal["fp32", "int8"], Option(help="int8 weights take a quarter of the space.")] = "fp32",
    revision: Revision = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Write a model in a format that runs without this package.

    The result's logits are checked against the model's.
    """
    result = api.export(**_get_api_arguments(invocation, overwrite=overwrite))
    print(f"Saved {result.path}. Its logits are within {result.error:.1e} of the model's.", file=sys.stderr)


def demo(
    model: Model,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="By default 7860, or any free port if that one is in use.")
    ] = None,
    revision: Revision = None,
    precision: Precision = "fp32",
    device: Device = None,
) -> None:
    """Try a model on a web page that only this computer can reach."""
    load_api()
    from hf_gpt1_lstm.demo.server import serve

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that uploads are deleted, as after Ctrl+C
    with serve(model, port=port, revision=revision, device=device, precision=precision) as server:
        print(f"The demo is at {server.url}", flush=True)
        print("Press Ctrl+C to stop it.", file=sys.stderr)
        server.wait()


def parse_assignments(flag: str, items: list[str] | None) -> dict[str, str]:
    """`["a=1", "b=2"]` as a dictionary. A later value replaces an earlier one."""
    for item in items or ():
        if "=" not in item:
            raise InputError(f"{flag} {item} has no value. Write it as {flag} {item}=VALUE.")
    return {key.strip(): value.strip() for key, _, value in (item.partition("=") for item in items or ())}


def _parse_settings(command: str, function: Callable, items: list[str] | None) -> dict[str, str]:
    """The values of --set. A name may not be another parameter of `function`."""
    settings = parse_assignments("--set", items)
    if reserved := settings.keys() & signature(function).parameters.keys():
        remedy = f"`gpt1-lstm {command} --help` lists the other options."
        raise InputError(f"--set {min(reserved)} is not a setting. {remedy}")
    return settings


def parse_columns(items: list[str] | None) -> dict[str, str]:
    """The column names for each field. A repeated field is ambiguous: it could mean both columns, or only the last."""
    columns: dict[str, str] = {}
    for item in items or ():
        [(field, names)] = parse_assignments("--column", [item]).items()
        if (previous := columns.setdefault(field, names)) != names:
            raise InputError(f"--column sets {field} twice. To use both, write --column {field}={previous},{names}.")
    return columns


def _get_api_arguments(invocation: Context, **overrides: Any) -> dict[str, Any]:
    """The command's parameters as keyword arguments: the function of `api` uses the same names."""
    arguments = {name: value for name, value in invocation.params.items() if name not in COMMAND_ONLY_PARAMETERS}
    if "columns" in arguments:
        arguments["columns"] = parse_columns(arguments["columns"])
    return arguments | overrides


def _require_data_or_texts(data: str | None, texts: list[str] | None) -> None:
    if (data is None) == (not texts):
        raise InputError("Pass either DATA or --text.")
