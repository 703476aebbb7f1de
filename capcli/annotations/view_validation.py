"""Validation that all views are readable and of one input type. Skipped files are reported."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from capcli.annotations.source import Source
from capcli.config.recipe import InputType
from capcli.dataset.records import Record, Skipped, View
from capcli.errors import CapcliError, ImageError, format_truncated_list
from capcli.limits import MAX_SKIPPED_FRACTION, MAX_VIEWS
from capcli.media.blank_images import UNIFORM_IMAGE_REASON
from capcli.media.identity import Identity, identify_images
from capcli.media.views import expand_cases
from capcli.progress import Reporter


class ValidatedRecords(NamedTuple):
    records: list[Record]  # with their views' keys and perceptual hashes
    kind: InputType
    width: int  # feature width of precomputed features


def validate_views(
    records: Sequence[Record], store_directory: Path, source: Source
) -> ValidatedRecords:
    """Identify every view, and return the records whose views are all readable.

    A case is kept or skipped as a whole, since its text may describe any of its views.
    """
    cases = expand_cases(dict.fromkeys(record.paths for record in records), source.reporter)
    oversized = {
        case_paths[0]: f"more than {MAX_VIEWS:,} views in one case, the limit"
        for case_paths, paths in cases.items()
        if len(paths) > MAX_VIEWS
    }
    cases = {case_paths: paths for case_paths, paths in cases.items() if len(paths) <= MAX_VIEWS}
    view_paths = dict.fromkeys(path for paths in cases.values() for path in paths)
    results = identify_images(store_directory, view_paths, source.reporter)
    identities = {path: result for path, result in results.items() if isinstance(result, Identity)}
    errors = {
        path: result.reason for path, result in results.items() if isinstance(result, ImageError)
    }
    input_type, width = _resolve_input_type(identities), _find_most_common_width(identities)
    for path in [path for path, result in identities.items() if result.width != width]:
        errors[path] = (
            f"has {identities.pop(path).width:,} features per row, but the others have {width:,}"
        )
    # A uniform view is skipped only if all views of its case are uniform.
    blank_cases = {
        case_paths
        for case_paths, paths in cases.items()
        if all(path in identities and identities[path].is_uniform for path in paths)
    }
    blank_reasons = {
        path: UNIFORM_IMAGE_REASON for case_paths in blank_cases for path in cases[case_paths]
    }
    skip_reasons = errors | blank_reasons | oversized
    _check_skip_limit(skip_reasons, len(results) + len(oversized), input_type, source)
    _report_read_limitations(identities, source.reporter)
    source.skipped.extend(Skipped(str(path), reason) for path, reason in skip_reasons.items())

    views = {}
    for case_paths, paths in cases.items():
        if unreadable := next((path for path in paths if path in errors), None):
            reason = f"its case lacks {unreadable.name}"
            source.skipped.extend(
                Skipped(str(path), reason) for path in paths if path in identities
            )
        elif case_paths not in blank_cases:
            views[case_paths] = tuple(_build_view(path, identities[path]) for path in paths)
    kept = [
        replace(record, views=case_views)
        for record in records
        if (case_views := views.get(record.paths))
    ]
    if not kept:
        raise CapcliError(
            f"No case has all of its files: see {format_truncated_list(skip_reasons, 3)}."
        )
    return ValidatedRecords(kept, input_type, width)


def _build_view(path: Path, identity: Identity) -> View:
    phash = bytes.fromhex(identity.phash)
    return View(path, identity.key, phash, identity.eight_bit, identity.patient_hash)


def _resolve_input_type(identities: dict[Path, Identity]) -> InputType:
    examples = {identity.kind: path for path, identity in identities.items()}
    if len(examples) > 1:
        description = " and ".join(
            f"{input_type} (such as {path})" for input_type, path in examples.items()
        )
        raise CapcliError(
            f"One model cannot read both {description}. Create one dataset per input type."
        )
    return next(iter(examples), "images")


def _find_most_common_width(identities: dict[Path, Identity]) -> int:
    counts = Counter(identity.width for identity in identities.values())
    return max(counts, key=counts.__getitem__, default=0)


def _check_skip_limit(
    skip_reasons: dict[Path, str], file_count: int, input_type: InputType, source: Source
) -> None:
    """Raise `CapcliError` if too many files are skipped.

    A few unreadable files are normal even in a small dataset; a wrong directory affects most.
    """
    if len(skip_reasons) > max(MAX_SKIPPED_FRACTION * file_count, min(5, file_count / 2)):
        examples = format_truncated_list(
            [f"{path} ({reason})" for path, reason in skip_reasons.items()], 3
        )
        raise CapcliError(
            f"{len(skip_reasons):,} of {file_count:,} {input_type} cannot be read, "
            f"and the limit is {MAX_SKIPPED_FRACTION:.0%}: {examples}. "
            f"Check the image directory{source.get_advice('images', ' (--images)')}."
        )


def _report_read_limitations(identities: dict[Path, Identity], reporter: Reporter) -> None:
    if multi_frame_names := [
        path.name for path, identity in identities.items() if identity.has_more_frames
    ]:
        reporter.note(
            f"Reading only the first frame of {format_truncated_list(multi_frame_names, 3)}."
        )
    slides = {
        path.name: identity for path, identity in identities.items() if identity.kind == "slides"
    }
    if unscaled_names := [
        name for name, identity in slides.items() if identity.magnification is None
    ]:
        reporter.note(
            f"{format_truncated_list(unscaled_names, 3)}: no magnification is stated, so tiles "
            "are extracted at the highest resolution, regardless of --magnification."
        )
