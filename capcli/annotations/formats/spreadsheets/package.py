"""The zip package of an .xlsx or .xlsb file: its parts and their relationships."""

import posixpath
from collections.abc import Iterator
from typing import IO, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZipFile


class Relationship(NamedTuple):
    type: str  # the last segment of the type's URI, such as "worksheet"
    part_name: str


class Package:
    """Part names are case-insensitive, and some writers separate them with backslashes."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._members = {_normalize_name(member.filename): member for member in archive.infolist()}
        self.workbook_part_name = next(
            (
                relationship.part_name
                for relationship in self._read_relationships("").values()
                if relationship.type == "officeDocument"
            ),
            "xl/workbook.xml",
        )
        self.relationships = self._read_relationships(self.workbook_part_name)

    @property
    def is_workbook(self) -> bool:
        return any(
            relationship.type.endswith("sheet") for relationship in self.relationships.values()
        )

    def open_part(self, part_name: str) -> IO[bytes]:
        """Open a part for reading. Raises `ValueError` if the package lacks it."""
        if part_name not in self._members:
            raise ValueError(f"the part {part_name} is missing")
        return self._archive.open(self._members[part_name])

    def open_parts(self, relationship_type: str) -> Iterator[IO[bytes]]:
        """Yield the workbook's optional part of `relationship_type`, if it has one."""
        extension = posixpath.splitext(self.workbook_part_name)[1]
        part_names = [
            r.part_name for r in self.relationships.values() if r.type == relationship_type
        ]
        for part_name in (*part_names, _normalize_name(f"xl/{relationship_type}{extension}")):
            if part_name in self._members:
                with self.open_part(part_name) as file:
                    yield file
                return

    def _read_relationships(self, part_name: str) -> dict[str, Relationship]:
        directory, name = posixpath.split(part_name)
        relationships_name = posixpath.join(directory, "_rels", f"{name}.rels")
        if relationships_name not in self._members:
            return {}
        with self.open_part(relationships_name) as file:
            return {
                element.get("Id", ""): Relationship(
                    element.get("Type", "").rpartition("/")[2],
                    _normalize_name(posixpath.join(directory, element.get("Target", ""))),
                )
                for element in ElementTree.parse(file).getroot()
            }


def _normalize_name(name: str) -> str:
    return posixpath.normpath(unquote(name).replace("\\", "/")).lstrip("/").lower()
