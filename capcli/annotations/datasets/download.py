"""Download and extraction of the public datasets."""

import shutil
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PureWindowsPath

from capcli.errors import CapcliError
from capcli.progress import Reporter
from capcli.workspace.files import check_free_space, replace_file, write_atomically

# images.cocodataset.org has no matching certificate; this is the same bucket over HTTPS.
_COCO_BASE_URL = "https://s3.amazonaws.com/images.cocodataset.org"
_FLICKR8K_BASE_URL = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k"

ARCHIVE_URLS = {
    "coco": (
        f"{_COCO_BASE_URL}/annotations/annotations_trainval2017.zip",
        f"{_COCO_BASE_URL}/zips/val2017.zip",
        f"{_COCO_BASE_URL}/zips/train2017.zip",
    ),
    "flickr8k": (
        f"{_FLICKR8K_BASE_URL}/Flickr8k_text.zip",
        f"{_FLICKR8K_BASE_URL}/Flickr8k_Dataset.zip",
    ),
}


def download_archives(urls: Sequence[str], root: Path, reporter: Reporter) -> None:
    """Download each archive and extract it into `root`, resuming after any interruption."""
    for url in urls:
        name = url.rsplit("/", 1)[-1]
        archive, completion_marker = root / f".{name}.download", root / f".{name}.unpacked"
        if completion_marker.exists():
            continue
        root.mkdir(parents=True, exist_ok=True)
        try:
            _fetch_archive(url, archive, f"Downloading {name}", reporter)
        except (OSError, HTTPException) as error:
            raise CapcliError(
                f"Cannot download {url}: {error}. Run the command again to resume, "
                f"or extract that file into {root} yourself."
            ) from error
        try:
            _extract_archive(archive, root, f"Extracting {name}", reporter)
        except (zipfile.BadZipFile, zlib.error) as error:
            archive.unlink()
            raise CapcliError(f"{url} is corrupt ({error}). Run the command again.") from error
        write_atomically(completion_marker, url)
        archive.unlink()


def _fetch_archive(url: str, archive: Path, label: str, reporter: Reporter) -> None:
    offset = archive.stat().st_size if archive.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left to fetch
            return
        raise
    is_resumed = response.status == HTTPStatus.PARTIAL_CONTENT
    remaining_bytes = int(response.headers.get("Content-Length", 0))
    check_free_space(archive.parent, remaining_bytes)
    with (
        response,
        archive.open("ab" if is_resumed else "wb") as file,
        reporter.task(f"{label} (kB)", remaining_bytes // 1000 or None) as advance,
    ):
        while chunk := response.read(256_000):
            file.write(chunk)
            remaining_bytes -= len(chunk)
            advance(len(chunk) // 1000)
    if remaining_bytes > 0:
        raise ConnectionError("the connection closed early")


def _extract_archive(archive: Path, root: Path, label: str, reporter: Reporter) -> None:
    with zipfile.ZipFile(archive) as zip_file:
        members = [
            member
            for member in zip_file.infolist()
            if not member.is_dir() and not member.filename.startswith("__MACOSX")
        ]
        for member in members:
            name = PureWindowsPath(member.filename)  # accepts both path separators
            if name.anchor or ".." in name.parts:
                raise zipfile.BadZipFile(f"{member.filename} would be extracted outside {root}")
        missing = [member for member in members if not (root / member.filename).exists()]
        check_free_space(root, sum(member.file_size for member in missing))
        temporary_path = archive.with_suffix(".member")
        with reporter.task(label, len(missing)) as advance:
            for member in missing:
                with zip_file.open(member) as member_file, temporary_path.open("wb") as file:
                    shutil.copyfileobj(member_file, file)
                (root / member.filename).parent.mkdir(parents=True, exist_ok=True)
                replace_file(temporary_path, root / member.filename)
                advance(1)
