"""Table entries (cells by column name), and the flattening of nested entries."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from capcli.annotations.schema.cell_parsing import deserialize_cell
from capcli.annotations.schema.choice_indexes import resolve_choice_indexes
from capcli.annotations.schema.roles import normalize_name
from capcli.annotations.source import QuestionDataError, Source
from capcli.errors import CapcliError

Entries = list[tuple[str, dict[str, Any]]]  # (location in the file, cells by column)

_CHAT_COLUMNS = ("conversations", "conversation", "messages", "texts")
_USER_SPEAKERS, _ASSISTANT_SPEAKERS = ("human", "user"), ("gpt", "assistant", "model", "bot")
_IMAGE_PLACEHOLDER = re.compile(r"<\|?image(?:_?\d+)?\|?>|(?:Picture \d+: ?)?<img>(.*?)</img>")


def flatten_entries(entries: Entries, source: Source) -> Entries:
    """Convert Label Studio's tasks, chats and choice indexes to plain rows."""
    names = list(dict.fromkeys(chain.from_iterable(cells for _, cells in entries)))
    if {"data", "annotations"}.issubset(names) and any(
        _is_label_studio_task(cells) for _, cells in entries
    ):
        return _flatten_label_studio_tasks(entries, source)
    for name in names:
        if normalize_name(name) in _CHAT_COLUMNS and any(
            _parse_messages(row.get(name), location) for location, row in entries
        ):
            return [turn for entry in entries for turn in _flatten_chat(*entry, name, source)]
    if source.content_type == "questions":
        return resolve_choice_indexes(entries, names, source)
    return entries


def _is_label_studio_task(cells: dict[str, Any]) -> bool:
    return isinstance(cells.get("data"), dict) and isinstance(cells.get("annotations"), list)


def _flatten_label_studio_tasks(tasks: Entries, source: Source) -> Entries:
    """Convert each text area to a column, named as in the labeling form.

    A single text area becomes the `caption` or `answer` column, unless a column option is set.
    """
    entries = []
    text_areas: set[str] = set()
    for location, task in tasks:
        texts: dict[str, list[Any]] = {}
        for annotation in _filter_dicts(task.get("annotations")):
            for result in (
                [] if annotation.get("was_cancelled") else _filter_dicts(annotation.get("result"))
            ):
                if result.get("type") == "textarea" and isinstance(result.get("value"), dict):
                    name = str(result.get("from_name") or "caption")
                    texts.setdefault(name, []).append(result["value"].get("text"))
        text_areas.update(texts)
        entries.append(
            (location, task["data"] if isinstance(task.get("data"), dict) else {}, texts)
        )
    if len(text_areas) == 1 and not source.get_explicit_column(source.text_role):
        (text_area,), name = text_areas, "answer" if source.has_questions else "caption"
        return [
            (location, data | {name: texts.get(text_area)}) for location, data, texts in entries
        ]
    return [(location, data | texts) for location, data, texts in entries]


def _flatten_chat(
    location: str, entry: dict[str, Any], chat_column: str, source: Source
) -> Entries:
    """Convert a conversation to one entry per assistant reply."""
    shared_cells = {name: value for name, value in entry.items() if name != chat_column}
    turns, question = [], ""
    images: list[Any] = []
    for speaker, content in _parse_messages(entry.get(chat_column), location):
        text = " ".join(_extract_text_parts(content, images))
        if speaker in _USER_SPEAKERS:
            question = text
        elif speaker in _ASSISTANT_SPEAKERS:
            turns.append((question, text))
    if images and not any(normalize_name(name).startswith("image") for name in shared_cells):
        shared_cells["image"] = images
    if not source.has_questions:
        if len(turns) > 1 and source.content_type != "sources":
            error_type = QuestionDataError if source.content_type == "references" else CapcliError
            raise error_type(
                f"{location}: this conversation has several turns, so it contains questions "
                "and no caption. Read it with `capcli preprocess vqa`."
            )
        return [
            (location, shared_cells | {"prompt": question, "caption": [text for _, text in turns]})
        ]
    entries = []
    for number, (turn_question, answer) in enumerate(turns or [(question, "")], 1):
        id_cell = (
            {"id": f"{shared_cells['id']}-{number}"}
            if len(turns) > 1 and "id" in shared_cells
            else {}
        )
        entries.append(
            (location, shared_cells | id_cell | {"question": turn_question, "answer": answer})
        )
    return entries


def _parse_messages(chat: Any, location: str) -> list[tuple[str, Any]]:
    """Return (speaker, content) pairs. The Cauldron stores both speakers in one object."""
    messages, chat = [], deserialize_cell(chat, location)
    if isinstance(chat, dict) and all(isinstance(values, list) for values in chat.values()):
        # Hugging Face's `Sequence` stores a list of objects as an object of lists.
        chat = [dict(zip(chat, turn, strict=True)) for turn in zip(*chat.values(), strict=False)]
    for message in _filter_dicts(chat):
        if speaker := message.get("from") or message.get("role"):
            messages.append((str(speaker).lower(), message.get("value") or message.get("content")))
        messages += [
            (speaker, message[speaker]) for speaker in ("user", "assistant") if speaker in message
        ]
    return messages


def _extract_text_parts(content: Any, images: list[Any]) -> Iterator[str]:
    """Yield the texts of a message, and append its image references to `images`."""
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, Mapping):
            image = part.get("image") or part.get("image_url") or part.get("url")
            images += [image.get("url") if isinstance(image, dict) else image] if image else []
            part = part.get("text")
        if part is not None:
            images += filter(None, _IMAGE_PLACEHOLDER.findall(str(part)))
            yield _IMAGE_PLACEHOLDER.sub(" ", str(part))


def _filter_dicts(values: Any) -> list[dict[str, Any]]:
    return (
        [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []
    )
