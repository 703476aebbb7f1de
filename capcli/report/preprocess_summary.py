"""A summary of the columns and the first record that `preprocess` read."""

from collections.abc import Sequence
from typing import Any

from capcli.annotations.source import NOT_USED
from capcli.config.task import Task
from capcli.dataset.records import Record
from capcli.errors import format_truncated_list


def format_input_summary(columns: dict[str, list[str]], example: dict[str, Any]) -> dict[str, str]:
    assignments = [
        f"{role} = {' + '.join(column_names)}"
        for role, column_names in columns.items()
        if role != NOT_USED
    ]
    fields = [f"{name} {value!r}" for name, value in example.items() if not isinstance(value, list)]
    lines = {
        "Columns": ", ".join(assignments),
        "Not used": format_truncated_list(columns.get(NOT_USED, ()), 20),
        "First row": ", ".join(fields),
    }
    for name, texts in example.items():
        if isinstance(texts, list):
            previews = [repr(text if len(text) <= 70 else f"{text[:67]}...") for text in texts]
            lines[f"First row {name}"] = format_truncated_list(
                previews, 2 if name == "captions" else 5
            )
    return {name: text for name, text in lines.items() if text}


def describe_first_record(records: Sequence[Record], task: Task) -> dict[str, Any]:
    record = next((record for record in records if record.captions), records[0])
    fields = {
        "id": None if record.id == record.image.name else record.id,
        "image": format_truncated_list([path.name for path in record.paths], 3),
        "split": record.split,
        "group": record.group,
        "question": record.question,
        "choices": list(record.choices),
        f"{task.output_noun}s": list(record.captions),
    }
    return {name: value for name, value in fields.items() if value not in (None, "", [])}
