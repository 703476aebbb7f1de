"""Selection of views in a case directory, and the limit on views per case."""

from PIL import Image
from recording_reporter import RecordingReporter

from capcli.annotations import view_validation
from capcli.annotations.source import Source
from capcli.dataset.records import Record, View
from capcli.media.views import list_view_paths


def write_case(directory, names):
    directory.mkdir()
    for name in names:
        Image.effect_noise((8, 8), 60).save(directory / name)
    return directory


def test_masks_are_not_views(tmp_path):
    case, notes = (
        write_case(tmp_path / "case", ["a.png", "a_mask.png", "b.png"]),
        RecordingReporter(),
    )
    assert list_view_paths([case], notes) == [case / "a.png", case / "b.png"]
    assert len(notes) == 1 and "a_mask.png" in notes[0]


def test_case_over_the_view_limit_is_skipped_and_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(view_validation, "MAX_VIEWS", 2)
    small = write_case(tmp_path / "small", ["a.png", "b.png"])
    large = write_case(tmp_path / "large", ["a.png", "b.png", "c.png"])
    records = [Record(case.name, (View(case),), None) for case in (large, small)]
    source = Source(path=tmp_path, reporter=RecordingReporter())
    (kept,) = view_validation.validate_views(records, tmp_path / "store", source).records
    assert kept.id == "small"
    assert source.skipped == [(str(large), "more than 2 views in one case, the limit")]
