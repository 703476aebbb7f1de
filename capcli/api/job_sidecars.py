"""The sidecars that `caption --sidecars` keeps and writes."""

import codecs
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from capcli.annotations.formats.sidecar_directory import read_sidecar_texts
from capcli.annotations.source import Source
from capcli.config.inference import CaptionOptions
from capcli.dataset.records import Record, clean_text
from capcli.errors import CapcliError, ImageError, UsageError, format_truncated_list
from capcli.limits import MAX_CAPTION_CHARACTERS
from capcli.media.archive import find_container
from capcli.outputs.overwrite_guard import Outputs
from capcli.outputs.receipts import GeneratedTexts
from capcli.outputs.sidecars import SidecarIndex, get_default_sidecar, list_sidecar_names
from capcli.workspace.files import write_atomically

_NO_SIDECAR_PATH_MESSAGE = (
    "--sidecars requires a case to be one file or directory on disk. Use --output"
)


class JobSidecars:
    """Decides, before captioning starts, which sidecars are kept and which are written."""

    def __init__(self, cases: Sequence[Record], options: CaptionOptions, outputs: Outputs) -> None:
        self._options, self._outputs = options, outputs
        self._index, self._generated = SidecarIndex(), GeneratedTexts()
        self._source = Source(path=Path(), encoding=options.encoding, reporter=options.reporter)
        self._errors: dict[Record, ImageError] = {}
        self._sidecars: dict[Record, list[Path]] = {}  # the sidecars that exist initially
        self._kept: dict[Record, Path] = {}  # the files whose text is used
        self._targets: dict[Record, Path] = {}  # the files to write
        self._initial_contents: dict[Path, bytes] = {}  # of the existing targets
        for case in cases:
            try:
                self._plan_case(case)
            except ImageError as error:
                self._errors[case] = error
            except OSError as error:
                self._errors[case] = ImageError(error.filename, str(error.strerror).lower())
        if cases and not any(map(_has_sidecar_path, cases)):
            raise UsageError(f"{cases[0].id}: {_NO_SIDECAR_PATH_MESSAGE}.")
        self._reject_shared_sidecars()
        self._check_case_texts(cases)
        self._report_plan()

    def get_error(self, case: Record) -> ImageError | None:
        """Return the error that prevents writing a sidecar for `case`, if any."""
        return self._errors.get(case)

    def is_kept(self, case: Record) -> bool:
        return case in self._kept

    def read_text(self, case: Record) -> str:
        """Return the current text of the sidecar of `case`, or raise `ImageError`."""
        source = _get_source_path(case)
        paths = dict.fromkeys([*_list_current_sidecars(source), *self._sidecars[case]])
        try:
            existing = [path for path in paths if path.is_file()]
            text = read_sidecar_texts({source: existing}, self._source)[source]
        except (CapcliError, OSError) as error:
            raise ImageError(case.image, f"cannot read its sidecar: {error}") from error
        if len(text) > MAX_CAPTION_CHARACTERS:
            reason = f"its sidecar has more than {MAX_CAPTION_CHARACTERS:,} characters, the limit"
            raise ImageError(case.image, reason)
        return text

    def write_text(self, case: Record, text: str) -> bool:
        """Write the sidecar, unless one was created or edited since the job started.

        Returns whether it was written. Raises `ImageError` if the file cannot be written.
        """
        source, target = _get_source_path(case), self._targets[case]
        created = set(_list_current_sidecars(source)).difference(self._sidecars[case])
        try:
            changed = [
                path
                for path in sorted({*created, target})
                if _read_contents(path).strip()
                and _read_contents(path) != self._initial_contents.get(path)
            ]
            if changed:
                self._options.reporter.note(f"Keeping {changed[0]}, which changed during the job.")
                return False
            self._generated.add_text(source, clean_text(text))
            # A symbolic link is replaced, because its target may be shared, as in a hub's cache.
            write_atomically(target, f"{text}\n")
        except (CapcliError, OSError) as error:
            raise ImageError(case.image, str(error)) from error
        self._initial_contents[target] = f"{text}\n".encode()  # a table may list an image twice
        return True

    def _plan_case(self, case: Record) -> None:
        if not _has_sidecar_path(case):
            raise ImageError(case.id, _NO_SIDECAR_PATH_MESSAGE)
        source = _get_source_path(case)
        adjacent_sidecars = self._index.find_sidecars(source)
        sidecars = self._index.find_case_sidecars(source) if source.is_dir() else adjacent_sidecars
        self._sidecars[case] = sidecars
        nonempty_sidecar = next((path for path in sidecars if _read_contents(path).strip()), None)
        if nonempty_sidecar and not self._options.overwrite_sidecars:
            self._kept[case] = nonempty_sidecar
            return
        # A text inside a case directory is never replaced: an adjacent sidecar takes precedence.
        target = (
            (nonempty_sidecar or adjacent_sidecars[0])
            if adjacent_sidecars
            else get_default_sidecar(source)
        )
        if self._outputs.is_input(target):
            raise ImageError(case.image, f"its sidecar {target} is an input of this command")
        self._targets[case] = target
        if adjacent_sidecars:
            self._initial_contents[target] = _read_contents(target)

    def _reject_shared_sidecars(self) -> None:
        """Skip every image of a shared sidecar, since its text would be read for all of them."""
        cases_by_sidecar = defaultdict(list)
        for case, sidecar in (self._kept | self._targets).items():
            cases_by_sidecar[os.path.abspath(sidecar)].append(case)  # noqa: PTH100
        for sidecar_path, cases in cases_by_sidecar.items():
            if len(names := dict.fromkeys(case.image.name for case in cases)) > 1:
                reason = f"{' and '.join(names)} would share {Path(sidecar_path).name}. Rename one."
                for case in cases:
                    self._errors[case] = ImageError(case.image, reason)
                    self._kept.pop(case, None)

    def _check_case_texts(self, cases: Sequence[Record]) -> None:
        """Refuse to add image sidecars where `preprocess` would read them instead of case texts."""
        if self._options.overwrite_sidecars or self._options.case:
            return
        directories = set(filter(Path.is_dir, map(Path, self._options.sources)))
        images_by_directory = defaultdict(list)
        for case in cases if directories else ():
            for directory in directories.intersection(case.image.parents):
                images_by_directory[directory].append(case.image)
        for directory, images in images_by_directory.items():
            matches = self._index.match_directory(images, directory)
            if matches.keys() != set(images):
                texts = [paths[0] for paths in matches.values() if paths]
                raise CapcliError(
                    f"{directory} has a text file per case ({format_truncated_list(texts, 2)}), "
                    "and sidecars of the images would take precedence over those. Pass the case "
                    "directories with --case, or add --overwrite-sidecars to write them anyway."
                )

    def _report_plan(self) -> None:
        note = self._options.reporter.note
        if kept := [path.name for path in self._kept.values()]:
            note(
                f"Keeping the existing sidecars {format_truncated_list(kept, 3)}. "
                "--overwrite-sidecars replaces them."
            )
        if empty := [
            path.name for path, data in self._initial_contents.items() if not data.strip()
        ]:
            note(f"Filling the empty sidecars {format_truncated_list(empty, 3)}.")


def _has_sidecar_path(case: Record) -> bool:
    return len(case.views) == 1 and not find_container(case.image)


def _get_source_path(case: Record) -> Path:
    return case.image.resolve() if case.image.name in ("", "..") else case.image


def _list_current_sidecars(source: Path) -> list[Path]:
    """Probe each name, since the directory listing of a `SidecarIndex` may be outdated."""
    return list(filter(os.path.isfile, map(source.with_name, list_sidecar_names(source))))


def _read_contents(path: Path) -> bytes:
    """Return the bytes of a sidecar without any UTF-8 byte order mark; empty if it is missing."""
    if not os.path.lexists(path):
        return b""
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)
