"""Locating and downloading a pretrained model, with a mock Hub client."""

from types import SimpleNamespace

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from recording_reporter import RecordingReporter

from capcli.config.recipe import KNOWN_REVISIONS, STARTER_BASE, EncoderChoice
from capcli.features.encoders import hub


@pytest.mark.parametrize("is_cached", [False, True])
def test_download_size_is_reported_before_download_unless_cached(monkeypatch, tmp_path, is_cached):
    events = RecordingReporter()

    def download_snapshot(source, revision, dry_run=False, **_):
        if not dry_run:
            events.append(f"fetch {source}@{revision}")
        sizes = {500_000_000: not is_cached, 7_000_000: False}
        return [
            SimpleNamespace(file_size=size, will_download=will_download)
            for size, will_download in sizes.items()
        ]

    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    hub.Repository("hf:a/b", tmp_path / "model/snapshots/c0", "c0", "idefics3").download(events)
    note = f"Downloading huggingface.co/a/b (500.0 MB) to the cache at {tmp_path}."
    assert events == [*([] if is_cached else [note]), "fetch a/b@c0"]


@pytest.mark.parametrize("has_pinned_revision", [True, False])
def test_pinned_revision_is_requested_with_fallback_to_main(
    monkeypatch, tmp_path, has_pinned_revision
):
    def download(source, name, revision="main"):
        if revision != "main" and not has_pinned_revision:
            raise LocalEntryNotFoundError("no such commit")
        (tmp_path / revision).mkdir()
        (tmp_path / revision / name).write_text("{}")
        return tmp_path / revision / name

    monkeypatch.setattr(hub, "hf_hub_download", download)
    repository = hub.Repository.find(EncoderChoice(encoder=STARTER_BASE))
    assert repository.revision == (KNOWN_REVISIONS[STARTER_BASE] if has_pinned_revision else "main")
