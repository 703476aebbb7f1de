"""The examples that predictions are aligned with: images or questions, with their references."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from capcli.annotations.rows import Row, has_image_level_ids, join_image_names, merge_fields
from capcli.annotations.schema.cell_parsing import normalize_id
from capcli.dataset.records import Fields, ImageId, Record, View, is_caption
from capcli.errors import format_truncated_list
from capcli.media.archive import EmbeddedPath, find_container
from capcli.progress import SILENT, Reporter

_NO_PATH = Path()


@dataclass(slots=True)
class Item:
    """An image, a case or a question, as a dataset or a references file names it."""

    id: ImageId
    files: Sequence[str] = ()  # one per view
    split: str | None = None
    captions: Sequence[str] = ()  # the references
    other_ids: Sequence[ImageId] = ()
    fields: Fields = ()
    group: str | None = None
    question: str = ""
    choices: tuple[str, ...] = ()

    @classmethod
    def from_record(cls, record: Record) -> Item:
        files = [
            EmbeddedPath(path.as_posix()) if find_container(path) else path.as_posix()
            for path in record.paths
        ]
        return cls(
            record.id,
            files,
            captions=record.captions,
            other_ids=record.other_ids,
            question=record.question,
        )

    @classmethod
    def from_question_row(cls, row: Row) -> Item:
        return cls(
            row.name,
            row.images,
            row.split,
            row.captions,
            fields=row.fields,
            group=row.group,
            question=row.question,
            choices=row.choices,
        )

    def to_record(self) -> Record:
        """Convert to a record whose view keys are file names, since no image is read."""
        return Record(
            self.id,
            tuple(View(_NO_PATH, file) for file in self.files or [f"id {self.id}"]),
            self.split,
            tuple(self.captions),
            self.group,
            self.question,
            self.choices,
        )


def gather_caption_items(rows: Sequence[Row], reporter: Reporter = SILENT) -> list[Item]:
    """Return one item for each image that has a caption, in each of its splits."""
    names = [normalize_id("+".join(row.images) or row.name) for row in rows]
    splits = {name: row.split for name, row in zip(names, rows, strict=True) if row.split}
    rows_by_image = defaultdict(list)
    for name, row in zip(names, rows, strict=True):
        rows_by_image[name, row.split or splits.get(name)].append(row)
    has_image_ids, items = has_image_level_ids(rows_by_image), []
    for (_, split), image_rows in rows_by_image.items():
        first_row = image_rows[0]
        ids = dict.fromkeys(row.id for row in image_rows if row.id is not None and has_image_ids)
        item_id, *other_ids = ids or [join_image_names(first_row.images) or first_row.name]
        captions = [text for row in image_rows for text in row.captions if is_caption(text)]
        group = next((row.group for row in image_rows if row.group is not None), None)
        fields = merge_fields(image_rows)
        items.append(Item(item_id, first_row.images, split, captions, other_ids, fields, group))
    if blank_locations := [
        row.location for row in rows for text in row.captions if not is_caption(text)
    ]:
        reporter.note(
            "Skipped references that are NA or have no words: "
            f"{format_truncated_list(blank_locations, 3)}."
        )
    return [item for item in items if item.captions]
