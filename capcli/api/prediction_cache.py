"""A run's predictions for a split, cached in its directory. A cache hit does not import torch."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from capcli.config.decoding import DecodingConfig
from capcli.config.evaluation import CompareOptions
from capcli.config.options import FrozenModel
from capcli.dataset.dataset_file import Dataset, DatasetHeader
from capcli.dataset.records import Record
from capcli.errors import CapcliError
from capcli.evaluation.leaks import exclude_leaked_records
from capcli.evaluation.lineage import trace_lineage
from capcli.workspace.files import write_atomically
from capcli.workspace.layout import Workspace
from capcli.workspace.run import Run

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_INFERENCE_DISTRIBUTIONS = ("capcli", "torch", "timm", "transformers", "tokenizers")


class CachedPredictions(FrozenModel):
    texts: list[str | None]  # per record; None if it was used to train or validate the model
    selection_indices: list[int]  # the records in the val split of the model's dataset
    decoding: str  # the decoding signature


def get_cached_predictions(
    run: Run, dataset: Dataset, records: list[Record], options: CompareOptions
) -> CachedPredictions:
    """Return the run's predictions for `records`, decoding and caching them on a miss."""
    with run.model_path.open("rb") as file:
        prefix = _hash_values(hashlib.file_digest(file, "sha256").hexdigest(), _hash_code())
    workspace = Workspace(options.workspace)
    request_hash = _hash_values(
        dataset.name,
        dataset.header.checksum,
        records[0].split,
        options.precision,
        options.device,
        DecodingConfig.from_options(options).model_dump(exclude_unset=True),
        # The leak check reads the datasets of the run's lineage.
        [
            _read_checksum(workspace.get_dataset_path(config.dataset))
            for config in trace_lineage(run.model_path).values()
        ],
    )
    path = run.prediction_cache_directory / f"{prefix}-{request_hash}.json"
    with suppress(OSError, ValueError):
        return CachedPredictions.model_validate_json(path.read_bytes())
    predictions = _predict_split(run, dataset, records, options)
    with suppress(OSError, CapcliError):  # another user's run may be read-only
        write_atomically(path, predictions.model_dump_json())
        for cache_path in run.prediction_cache_directory.glob("*.json"):
            if not cache_path.name.startswith(prefix):
                cache_path.unlink()
    return predictions


def _predict_split(
    run: Run, dataset: Dataset, records: list[Record], options: CompareOptions
) -> CachedPredictions:
    from capcli.features.provider import Environment
    from capcli.inference.predictions import Query
    from capcli.inference.predictor import Predictor

    environment, decoding = Environment.from_options(options), DecodingConfig.from_options(options)
    predictor = Predictor.load([run.model_path], environment, dataset.header.task)
    (model,) = predictor.models
    model.check_input_type(dataset.header.recipes[0], dataset.name)
    scored_records, _, selection_records = exclude_leaked_records(
        records, dataset, {run.model_path: model.origin}, environment.workspace, options.reporter
    )
    predictor.prepare_features(scored_records)
    texts = {}
    with options.reporter.task(
        f"{dataset.header.task.progress_label} with {run.name}", len(scored_records)
    ) as advance:
        for record, prediction in zip(
            scored_records,
            predictor.predict(map(Query.from_record, scored_records), decoding),
            strict=True,
        ):
            texts[record] = prediction.best.text
            advance(1)
    signature = decoding.apply_defaults(predictor.search_defaults).format_signature()
    return CachedPredictions(
        texts=list(map(texts.get, records)),
        selection_indices=[i for i, record in enumerate(records) if record in selection_records],
        decoding=signature,
    )


@cache
def _hash_code() -> str:
    """Hash capcli's source and the libraries' versions, since any of them can change a text."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.read_bytes())
    return _hash_values(digest.hexdigest(), *map(version, _INFERENCE_DISTRIBUTIONS))


def _hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def _read_checksum(dataset_file: Path) -> str | None:
    with suppress(OSError, CapcliError):
        return DatasetHeader.read(dataset_file).checksum
    return None
