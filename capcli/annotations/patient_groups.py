"""Selection of the DICOM patient hashes that group a dataset's records."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from capcli.annotations.source import Source
from capcli.dataset.records import Record

_MIN_PLACEHOLDER_RATIO = 10  # case count of a placeholder, relative to the next largest patient


def resolve_patient_hashes(records: list[Record], source: Source) -> list[Record]:
    """Return `records` without the patient hashes that must not group them, and report the rest.

    `--group-by` overrides all hashes. The placeholder of an anonymizer identifies no patient.
    """
    cases = {(v.patient_hash, r.paths) for r in records for v in r.views if v.patient_hash}
    case_counts = Counter(patient_hash for patient_hash, _ in cases)
    if not case_counts:
        return records
    if source.group_by:
        source.reporter.note(f"--group-by {source.group_by} replaces grouping by DICOM PatientID.")
        return _clear_hashes(records, case_counts)
    (largest, largest_count), *others = case_counts.most_common(2)
    min_count = _MIN_PLACEHOLDER_RATIO * others[0][1] if others else 2
    if largest_count >= min_count and 2 * largest_count > len(cases):
        advice = " If a column names the patients, add --group-by COLUMN."
        source.reporter.note(
            f"{largest_count:,} of {len(cases):,} DICOM cases have the same PatientID, so it is "
            "treated as an anonymizer's placeholder and does not group them."
            + ("" if source.columns.get("group") else source.get_advice("group_by", advice))
        )
        records = _clear_hashes(records, {largest})
        del case_counts[largest]
    if case_counts.total() > len(case_counts):
        source.reporter.note(
            f"Grouping {case_counts.total():,} DICOM cases into {len(case_counts):,} patients by a "
            "hash of PatientID. Random splits keep a patient together."
            + source.get_advice("group_by", " --group-by none disables grouping.")
        )
    return records


def _clear_hashes(records: list[Record], hashes: Collection[str]) -> list[Record]:
    return [
        replace(
            record,
            views=tuple(
                view._replace(patient_hash="") if view.patient_hash in hashes else view
                for view in record.views
            ),
        )
        for record in records
    ]
