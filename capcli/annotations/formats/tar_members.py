"""The members of a tar file, read once with checks for limits and truncation."""

import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from capcli.annotations.source import build_size_limit_error
from capcli.errors import CapcliError, summarize_error
from capcli.limits import MAX_ANNOTATION_BYTES, MAX_ARCHIVE_MEMBERS, MAX_COMPRESSION_RATIO

_CHUNK_BYTES = 2**20
_END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE
_ZEROED_TEXT_SUFFIX = bytes(4)  # more zeros than the last character of UTF-32 text has


class _StrictTarInfo(tarfile.TarInfo):
    """`tarfile` treats a partial, corrupt or missing header as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if not archive.offset or type(error).__name__ == "EOFHeaderError":
                raise
            raise EOFError(f"{error} at byte {archive.offset:,}") from error


def read_tar_members(
    path: Path, is_text: Callable[[str], bool]
) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Yield each member, with its contents if it is a file whose name satisfies `is_text`."""
    max_offset, text_bytes = MAX_ANNOTATION_BYTES + MAX_COMPRESSION_RATIO * path.stat().st_size, 0
    try:
        with tarfile.open(path, tarinfo=_StrictTarInfo) as archive:
            for member_count, member in enumerate(iter(archive.next, None), 1):
                archive.members.clear()  # type: ignore[attr-defined]
                has_text = member.isfile() and is_text(member.name)
                text_bytes += member.size if has_text else 0
                if member_count > MAX_ARCHIVE_MEMBERS:
                    raise build_size_limit_error(
                        path, f"has more than {MAX_ARCHIVE_MEMBERS:,} members"
                    )
                if member.offset_data + member.size > max_offset:
                    raise build_size_limit_error(
                        path, f"unpacks to more than {MAX_COMPRESSION_RATIO} times its size"
                    )
                if text_bytes > MAX_ANNOTATION_BYTES:
                    raise build_size_limit_error(
                        path, f"holds more than {MAX_ANNOTATION_BYTES // 2**20} MiB of text"
                    )
                file = archive.extractfile(member) if has_text else None
                content = file.read() if file else b""
                if content.endswith(_ZEROED_TEXT_SUFFIX):
                    raise EOFError(f"{member.name} ends in zero bytes")
                yield member, content
            _check_padding(archive, max_offset)
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        if isinstance(error, EOFError) or "unexpected end" in str(error):
            raise CapcliError(
                f"{path} is truncated or damaged: {summarize_error(error)} "
                "Download or write it again."
            ) from error
        raise CapcliError(
            f"{path} cannot be read as a tar file: {summarize_error(error)}"
        ) from error


def _check_padding(archive: tarfile.TarFile, max_offset: int) -> None:
    """Raise `EOFError` unless only the end marker and record padding follow the last member."""
    file = archive.fileobj
    while file.tell() <= max_offset and (chunk := file.read(_CHUNK_BYTES)):
        if chunk.strip(b"\0"):
            raise EOFError(f"zero bytes at byte {archive.offset:,} are followed by more data")
    padding_bytes = file.tell() - archive.offset - _END_MARKER_BYTES
    # `tar --blocking-factor` sets a record size other than the default, usually a power of two.
    record_bytes = min(file.tell() & -file.tell(), _CHUNK_BYTES)
    if padding_bytes >= max(tarfile.RECORDSIZE, record_bytes):
        raise EOFError(f"it holds only zero bytes from byte {archive.offset:,} on")
