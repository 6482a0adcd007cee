"""Arrow data: a `Dataset`, a Hub dataset or a Parquet file, with its class names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants

from hf_gpt1_lstm.data.columns import ColumnResolver, parse_split, select_part
from hf_gpt1_lstm.data.files import InputFile, check_compression_ratio, path_exists
from hf_gpt1_lstm.data.readers.records import Table
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.hub_requests import HubError, guard_hub_requests, resolve_snapshot

HUB_PREFIX = "hf://datasets/"
REVISION_PATTERN = r"\w[^\s~^:?*\[\\#]*"  # a branch, tag or commit
HUB_ID = re.compile(
    rf"(?P<path>\w[\w.-]*/\w[\w.-]*)(?::(?P<name>[^@/#]+))?(?:@(?P<split>[^/#]+))?(?:#(?P<revision>{REVISION_PATTERN}))?",
    re.ASCII,
)
PARQUET_REVISION = "refs/convert/parquet"  # the Hub's converted copy, with a directory for each config
FILE_SUFFIX = re.compile(r"\.[a-z][a-z\d]{1,6}", re.IGNORECASE)


def read_dataset(name: str, dataset: Any, split: str) -> Table:
    if isinstance(dataset, Mapping):
        remedy = 'Select one: add @SPLIT to a Hub name, or pass dataset["SPLIT"] in Python.'
        dataset = dataset[select_part(name, list(map(str, dataset)), split, None, remedy)]
    if getattr(dataset, "format", {}).get("type") == "custom":  # any other format would drop its `set_transform`
        rows = iter(dataset)
    elif dataset.features is None:  # a stream whose rows need not fit Arrow's types
        rows = iter(dataset.with_format(None))
    else:
        rows = _iter_arrow_rows(dataset.with_format("arrow").iter(1000), dataset.features)
    return Table(name, "row", enumerate(rows, 1), class_names=_get_class_names(dataset.features))


def read_parquet(file: InputFile, resolver: ColumnResolver) -> Table:
    # Read directly: `load_dataset` would keep a copy, and serve it again for an edit with the same timestamp.
    import pyarrow.parquet

    def iter_features_and_rows() -> Iterator[Any]:
        with file.open_binary() as stream:
            try:
                parquet = pyarrow.parquet.ParquetFile(stream)
                groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
                uncompressed_size = sum(group.total_byte_size + group.num_rows for group in groups)
                check_compression_ratio(file, uncompressed_size, stream.seek(0, os.SEEK_END))
                yield (features := _convert_schema(parquet.schema_arrow))
                yield from _iter_arrow_rows(parquet.iter_batches(1000), features)
            except pyarrow.ArrowException as error:
                raise InputError(f"{file.name} is not a valid Parquet file ({error}). Save it again.") from error

    rows = iter_features_and_rows()
    class_names = _get_class_names(next(rows))  # the features come first, and the file stays open for the rows
    return Table(file.name, "row", enumerate(rows, 1), file, class_names=class_names)


def _convert_schema(schema: Any) -> Any:
    """The features of the columns whose types `datasets` supports. Others, such as maps and UUIDs, need none."""
    import datasets
    import pyarrow

    features = datasets.Features()
    for field in schema:
        with suppress(ValueError, TypeError, NotImplementedError):
            features.update(datasets.Features.from_arrow_schema(pyarrow.schema([field], schema.metadata)))
    return features


def _convert_column(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except ValueError, OverflowError:  # a date or time outside Python's range
        return column.cast("string").to_pylist()


def _iter_arrow_rows(batches: Iterable[Any], features: Any) -> Iterator[dict[str, Any]]:
    """Decode only the `Json` features, which would otherwise keep their quotes. Images stay encoded."""
    json_features = type(features)({name: feature for name, feature in features.items() if "Json(" in repr(feature)})
    for batch in batches:
        names = batch.schema.names
        for cells in zip(*map(_convert_column, batch.columns), strict=True):
            row = dict(zip(names, cells, strict=True))
            if json_features:
                row |= json_features.decode_example({name: row[name] for name in json_features})
            yield row


def _get_class_names(features: Any) -> dict[str, list[str]]:
    flat_features = features.flatten() if features else {}
    item_features = {column: getattr(feature, "feature", feature) for column, feature in flat_features.items()}
    return {column: list(feature.names) for column, feature in item_features.items() if hasattr(feature, "names")}


def parse_hub_name(data: Any) -> re.Match[str] | None:
    """The parts of `data`, if it names a Hub dataset. A mistyped local path must never be sent to the Hub.

    So a name without `HUB_PREFIX` needs a standard split name after @, or a copy in the Hub's local cache.
    """
    if isinstance(data, str) and data.startswith(HUB_PREFIX):
        return HUB_ID.fullmatch(data.removeprefix(HUB_PREFIX))
    if not (hub_name := _match_bare_name(data)):
        return None
    cache_directory = Path(constants.HF_HUB_CACHE, "datasets--" + hub_name["path"].replace("/", "--"))
    return hub_name if parse_split(hub_name["split"] or "") or path_exists(cache_directory) else None


def _match_bare_name(data: Any) -> re.Match[str] | None:
    hub_name = HUB_ID.fullmatch(data) if isinstance(data, str) else None
    if not hub_name or path_exists((path := Path(hub_name["path"])).parent) or FILE_SUFFIX.fullmatch(path.suffix):
        return None
    return hub_name


def load_if_on_hub(data: Any) -> Any:
    """The dataset that a Hub name denotes, loaded once for several passes. Other data is returned unchanged."""
    if not (hub_name := parse_hub_name(data)):
        if _match_bare_name(data):
            raise InputError(
                f"There is no file or directory {data[:300]!r} in {Path.cwd()}. Check the path or, "
                f"for a dataset on the Hub, write {HUB_PREFIX}{data[:300]}."
            )
        return data
    import datasets

    try:
        snapshot = resolve_snapshot(hub_name["path"], "dataset", hub_name["revision"])
        options = {"path": hub_name["path"], "name": hub_name["name"]}
        if snapshot.commit:
            options["revision"] = snapshot.commit
        if (revision := hub_name["revision"]) not in (None, "main"):
            # Without the Hub, `datasets` reads the latest copy in its cache, whichever revision that is of.
            options["cache_dir"] = str(Path(datasets.config.HF_DATASETS_CACHE, "revisions", quote(revision, safe="")))
        if revision == PARQUET_REVISION:
            options["data_dir"] = options.pop("name")
        with guard_hub_requests(snapshot.describe_error, snapshot.is_offline):
            return _load_dataset(options, hub_name["split"])
    except HubError:
        raise
    except Exception as error:  # each format's reader has errors of its own
        cause = f" ({error.__cause__})" if error.__cause__ else ""  # only the cause describes a file's defect
        raise InputError(
            f"There is no file or directory {data!r}, and it did not load as a Hub dataset "
            f"(owner/name[:config][@split][#revision]): {error}{cause}"
        ) from error


def _load_dataset(options: dict[str, Any], split: str | None) -> Any:
    import datasets

    try:
        dataset = datasets.load_dataset(**options, split=split)
    except datasets.exceptions.DatasetGenerationError:
        # Types that were inferred from a CSV file's first rows may not fit later ones.
        streams: Any = datasets.load_dataset(**options, streaming=True)
        if (stream := next(iter(streams.values()))).builder_name != "csv":
            raise
        features = stream.features or dict.fromkeys(next(iter(stream)), datasets.Value("string"))
        return _load_csv_as_text(options, split, features)
    first_split = next(iter(dataset.values())) if isinstance(dataset, Mapping) else dataset
    return _load_csv_as_text(options, split, first_split.features) if first_split.builder_name == "csv" else dataset


def _load_csv_as_text(options: dict[str, Any], split: str | None, inferred_features: Any) -> Any:
    """Load every column but a ClassLabel as text, since `datasets` converts 007 to 7 and NA to null."""
    import datasets

    # Separate from the default cache, where other programs expect the inferred types. Both work offline.
    cache_directory = Path(options.get("cache_dir", datasets.config.HF_DATASETS_CACHE), "as-written")
    builder: Any = datasets.load_dataset_builder(**options | {"cache_dir": str(cache_directory)})
    text_columns = [column for column, feature in inferred_features.items() if isinstance(feature, datasets.Value)]
    builder.info.features = datasets.Features(inferred_features | dict.fromkeys(text_columns, datasets.Value("string")))
    builder.config.converters = dict.fromkeys(text_columns, str.strip)
    builder.config.keep_default_na, builder.config.na_values = False, [""]
    if getattr(builder.config, "features", None):  # a card may override the CSV reader's types
        builder.config.features = builder.info.features
    builder.download_and_prepare()
    return builder.as_dataset(split)
