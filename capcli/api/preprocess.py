"""`preprocess`: reads annotations, creates a dataset, and stores its image features."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from capcli.annotations import read_records
from capcli.annotations.datasets.download import ARCHIVE_URLS, download_archives
from capcli.annotations.patient_groups import resolve_patient_hashes
from capcli.annotations.source import Source
from capcli.annotations.validation import (
    check_caption_lengths,
    check_unique_ids,
    filter_usable_labels,
)
from capcli.annotations.view_validation import ValidatedRecords, validate_views
from capcli.api.keywords import expand_options
from capcli.config.options import to_list
from capcli.config.preprocessing import READERS, PreprocessOptions, ReaderOptions, VocabularyOptions
from capcli.config.recipe import (
    DEFAULT_MAGNIFICATION,
    EncoderChoice,
    Recipe,
    check_encoder_options_apply,
)
from capcli.dataset.dataset_file import Dataset, DatasetHeader, is_dataset_file
from capcli.dataset.duplicates import has_group
from capcli.dataset.records import SPLITS, Skipped, index_views_by_key
from capcli.dataset.splits import (
    assign_splits,
    check_groups,
    describe_split_overlap,
    drop_leaked_records,
    truncate_splits,
)
from capcli.errors import (
    CapcliError,
    DamagedFileError,
    UsageError,
    format_flag,
    format_truncated_list,
)
from capcli.features.extraction import extract_features
from capcli.features.provider import Environment
from capcli.features.store.leases import register_workspace
from capcli.features.store.weights import inherit_encoder_choice
from capcli.outputs.overwrite_guard import Outputs
from capcli.report.preprocess_summary import describe_first_record, format_input_summary
from capcli.runtime.process_group import init_process_group
from capcli.text.vocabulary_builder import learn_vocabulary
from capcli.workspace.layout import Workspace


@dataclass(frozen=True)
class PreprocessResult:
    """A dataset's counts per split, and how its source was parsed."""

    dataset: str
    images: dict[str, int]
    cases: dict[str, int]  # empty unless a case has several views
    captions: dict[str, int]
    questions: dict[str, int]
    encoded: int
    cached: int
    skipped: list[Skipped]
    vocabulary: int
    tokenizer: str
    unknown_rate: float  # the fraction of training tokens outside the vocabulary
    features: str
    columns: dict[str, list[str]]  # by role, including the unused columns
    example: dict[str, Any]  # one record, as parsed


@expand_options(PreprocessOptions)
def preprocess(options: PreprocessOptions) -> PreprocessResult:
    """Read a dataset, and encode its images into the feature store.

    An existing dataset keeps its encoder and vocabulary options, except those passed explicitly.

    Args:
        kind: The name of the `capcli preprocess` subcommand, whose flags are the keywords.
        source: The annotation file or dataset directory; `custom` and `vqa` also accept a list.

    Raises:
        CapcliError: The source or an option is invalid, or the dataset would change although
            runs depend on it and `overwrite` is false.
    """
    reader, name = READERS[options.kind], options.name or options.kind
    reader_fields = {field for group in reader.option_groups for field in group.model_fields}
    options.reject_options(
        ReaderOptions.model_fields.keys() - reader_fields, f"does not apply to {options.kind}"
    )
    root, *additional_paths = map(
        Path, to_list(options.source) or [_find_default_root(options.kind)]
    )
    if additional_paths and not reader.accepts_multiple_sources:
        raise UsageError(f"{options.kind} takes one source, but got {1 + len(additional_paths)}.")
    with init_process_group(
        "Run the command again; the stored features are reused."
    ) as process_group:
        environment = Environment.from_options(options, process_group)
        workspace, reporter = environment.workspace, environment.reporter
        dataset_path = workspace.get_dataset_path(name)
        Outputs([root, *additional_paths, options.karpathy], options.overwrite).check_path(
            dataset_path, is_dataset_file
        )
        choice, settings = _inherit_options(
            options, _read_previous_header(dataset_path), environment
        )
        if options.download:
            process_group.run_on_main(
                lambda: download_archives(ARCHIVE_URLS[options.kind], root, reporter)
            )

        source = Source(
            path=root,
            additional_paths=tuple(additional_paths),
            reporter=reporter,
            available_options=frozenset(reader_fields),
            **options.get_explicit_options(ReaderOptions),
        )
        validated, skipped, columns = process_group.run_on_main(
            lambda: _read_and_split_records(options, source, workspace)
        )
        records, feature_config = (
            validated.records,
            _select_feature_config(validated, choice, options),
        )
        training_records = [record for record in records if record.split == "train"]
        vocabulary = learn_vocabulary(
            [text for record in training_records for text in record.captions],
            settings.get("tokenizer"),
            settings.get("min_count"),
            reporter,
            reader.task,
            [record.question for record in training_records if record.question],
        )
        unknown_rate = check_caption_lengths(training_records, vocabulary)
        dataset = Dataset.create(
            name, records, vocabulary, (), reader.task, reader.has_official_splits, settings
        )
        # Fail before the slow feature extraction if the dataset must not change.
        _reconcile_with_previous(dataset, workspace, options.overwrite)

        example = describe_first_record(records, reader.task)
        preview = [
            f"{label}: {text}" for label, text in format_input_summary(columns, example).items()
        ]
        with extract_features(records, feature_config, environment, preview) as extraction:
            encoded_dataset = dataset.with_recipes(extraction.recipe)
            process_group.run_on_main(
                lambda: _reconcile_with_previous(
                    encoded_dataset, workspace, options.overwrite
                ).save(dataset_path)
            )
    return PreprocessResult(
        dataset=name,
        images=dataset.header.images,
        cases=dataset.header.cases,
        captions=dataset.header.captions,
        questions=dataset.header.questions,
        encoded=len(extraction.encoded),
        cached=len(index_views_by_key(records).keys() - extraction.encoded),
        skipped=skipped,
        vocabulary=vocabulary.size,
        tokenizer=vocabulary.kind,
        unknown_rate=unknown_rate,
        features=str(extraction.recipe),
        columns=columns,
        example=example,
    )


def _read_previous_header(dataset_path: Path) -> DatasetHeader | None:
    try:
        return DatasetHeader.read(dataset_path)
    except FileNotFoundError, DamagedFileError:
        return None


def _inherit_options(
    options: PreprocessOptions, previous: DatasetHeader | None, environment: Environment
) -> tuple[EncoderChoice, dict[str, Any]]:
    """Return the encoder choice and vocabulary settings, with defaults from `previous`.

    An explicit `encoder` resets the other encoder options.
    """
    encoder_options, settings = (
        options.get_explicit_options(EncoderChoice),
        options.get_explicit_options(VocabularyOptions),
    )
    choice = EncoderChoice(**encoder_options)
    if previous is None:
        return choice, settings
    inherited_options = {
        name: value for name, value in previous.settings.items() if name not in settings
    }
    settings = inherited_options | settings
    if "encoder" not in encoder_options and previous.recipes[0].input_type != "feature files":
        inherited_choice = inherit_encoder_choice(
            environment.store, previous.recipes[0], encoder_options
        )
        inherited_options |= {
            name: value for name, value in inherited_choice if value != getattr(choice, name)
        }
        choice = inherited_choice
    if inherited_options:
        flags = " ".join(
            f"{format_flag(name)} {value}" for name, value in inherited_options.items()
        )
        environment.reporter.note(f"Keeping the dataset's {flags}.")
    return choice, settings


def _read_and_split_records(
    options: PreprocessOptions, source: Source, workspace: Workspace
) -> tuple[ValidatedRecords, list[Skipped], dict[str, list[str]]]:
    """Return the records with keys and splits, the skipped inputs, and the columns by role."""
    task, limit = READERS[options.kind].task, options.limit
    records = filter_usable_labels(read_records(options.kind, source), source, task)
    check_unique_ids(records, source)
    if source.get_explicit_column("group"):
        check_groups(records)
    # With --limit, keep enough records to fill a random split without reading every image.
    records = truncate_splits(records, limit and 20 * limit + 100)
    workspace.create()
    register_workspace(workspace)
    validated = validate_views(records, workspace.store, source)
    records, leaked_records = drop_leaked_records(resolve_patient_hashes(validated.records, source))
    is_random_split = not any(record.split for record in records)
    records = truncate_splits(assign_splits(records, task), limit)
    check_unique_ids(records, source)
    for note in describe_split_overlap(records):
        source.reporter.note(note)
    labeled_splits = {record.split for record in records if record.captions}
    if (
        is_random_split
        and labeled_splits
        and (empty_splits := [split for split in SPLITS if split not in labeled_splits])
    ):
        advice = source.get_advice("group_by", " --group-by none disables grouping.")
        source.reporter.note(
            f"There are too few distinct images or cases to fill {' and '.join(empty_splits)}."
            + (advice if any(map(has_group, records)) else "")
        )
    columns = {role: names for role, names in source.columns.items() if names}
    return validated._replace(records=records), source.skipped + leaked_records, columns


def _select_feature_config(
    validated: ValidatedRecords, choice: EncoderChoice, options: PreprocessOptions
) -> EncoderChoice | Recipe:
    """Adapt `choice` to the input type, or return the recipe of precomputed features."""
    check_encoder_options_apply(options.get_explicit_options(EncoderChoice), validated.kind)
    if validated.kind == "feature files":
        return Recipe.from_precomputed_features(validated.width)
    if validated.kind == "slides":
        magnification = choice.magnification or DEFAULT_MAGNIFICATION
        return choice.model_copy(update={"magnification": magnification, "grid": None})
    return choice.model_copy(update={"magnification": None})


def _find_default_root(kind: str) -> Path:
    candidates = (Path("data", kind), Path(kind))
    return next((candidate for candidate in candidates if candidate.is_dir()), candidates[0])


def _reconcile_with_previous(dataset: Dataset, workspace: Workspace, overwrite: bool) -> Dataset:
    """Return `dataset` with the previous version's recipes, if its fingerprint is unchanged.

    Raises `CapcliError` if it changed, runs depend on it, and `overwrite` is false.
    """
    fingerprint = dataset.header.fingerprint
    if (previous := _read_previous_header(workspace.get_dataset_path(dataset.name))) is None:
        return dataset
    if previous.fingerprint == fingerprint:
        return dataset.with_recipes(*previous.recipes)
    configs = {run.name: run.read_config() for run in workspace.list_runs()}
    dependent_runs = [
        name
        for name, config in configs.items()
        if (config.dataset, config.fingerprint) == (dataset.name, previous.fingerprint)
    ]
    if dependent_runs and not overwrite:
        raise CapcliError(
            f"This would change the dataset {dataset.name}, on which "
            f"{format_truncated_list(dependent_runs)} trained. "
            "Choose another --name, or add --overwrite."
        )
    return dataset
