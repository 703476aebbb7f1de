"""Decoders for Parquet cells, built from the Arrow schema and its Hugging Face features."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types

Decoder = Callable[[Any], Any]
Feature = Any  # a node of the `datasets` library's serialized features; None if there is none

_LIST_TYPES = (
    pyarrow.ListType,
    pyarrow.LargeListType,
    pyarrow.FixedSizeListType,
    pyarrow.ListViewType,
    pyarrow.LargeListViewType,
)


def read_features(schema: pyarrow.Schema) -> dict[str, Feature]:
    """Return the feature of each column, if the `datasets` library wrote the file."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def get_item_type(data_type: pyarrow.DataType, feature: Feature = None) -> tuple[Any, Feature]:
    """Return the type and feature inside any lists and dictionary encoding."""
    data_type = _get_storage_type(data_type)
    if is_list(data_type):
        return get_item_type(data_type.value_type, _get_item_feature(feature))
    return data_type, feature


def is_list(data_type: pyarrow.DataType) -> bool:
    data_type = _get_storage_type(data_type)
    return isinstance(data_type, _LIST_TYPES) and not types.is_map(data_type)


def is_binary(data_type: pyarrow.DataType) -> bool:
    return data_type in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


def is_file_struct(data_type: pyarrow.DataType) -> bool:
    """Return whether this is the `{bytes, path}` struct of an image, a recording or a PDF."""
    if not types.is_struct(data_type) or data_type.get_field_index("bytes") < 0:
        return False
    bytes_type = _get_storage_type(data_type.field("bytes").type)
    return is_binary(bytes_type) or types.is_null(bytes_type)


def iterate_file_features(data_type: pyarrow.DataType, feature: Feature) -> Iterator[str]:
    """Yield the feature name, such as `Image` or `Audio`, of each file struct at any depth."""
    data_type, feature = get_item_type(data_type, feature)
    if is_file_struct(data_type):
        yield get_feature_name(feature) or "Image"
    elif types.is_struct(data_type):
        for field in data_type:
            yield from iterate_file_features(field.type, _get_field_feature(feature, field.name))


def get_feature_name(feature: Feature) -> str | None:
    name = feature.get("_type") if isinstance(feature, dict) else None
    return name if isinstance(name, str) else None


def build_decoder(data_type: pyarrow.DataType, feature: Feature) -> Decoder | None:
    """Return a function from a non-null value of `to_pylist` to a cell, or None for identity."""
    data_type, feature_name = _get_storage_type(data_type), get_feature_name(feature)
    if types.is_map(data_type):
        decode_item = _accept_null(build_decoder(data_type.item_type, None))
        return lambda pairs: {str(key): decode_item(value) for key, value in pairs}
    if is_list(data_type):
        if decoder := build_decoder(data_type.value_type, _get_item_feature(feature)):
            decode_item = _accept_null(decoder)
            return lambda items: list(map(decode_item, items))
    elif types.is_struct(data_type) and not is_file_struct(data_type):
        decoders = {
            field.name: _accept_null(decoder)
            for field in data_type
            if (decoder := build_decoder(field.type, _get_field_feature(feature, field.name)))
        }
        if decoders:
            return lambda value: value | {name: decoders[name](value[name]) for name in decoders}
    elif feature_name == "ClassLabel" and types.is_integer(data_type) and feature.get("names"):
        return lambda index: _decode_class_label(index, feature["names"])
    elif feature_name == "Json" or isinstance(data_type, pyarrow.JsonType):
        return lambda value: json.loads(value, strict=False) if isinstance(value, str) else value
    elif is_binary(data_type) or types.is_fixed_size_binary(data_type):
        return _decode_binary
    elif types.is_float32(data_type):  # 0.1 would widen to 0.10000000149
        return lambda value: float(str(np.float32(value)))
    return None


def _decode_class_label(index: int, names: list[str]) -> str | None:
    """-1 is the label of an unlabelled example."""
    if not -1 <= index < len(names):
        raise ValueError(f"the class label {index} has no name among {len(names)}")
    return None if index == -1 else names[index]


def _decode_binary(value: bytes) -> str:
    """Older writers store text as binary. Other bytes, such as a digest, become hexadecimal."""
    return value.hex() if (text := decode_text(value)) is None else text


def decode_text(value: bytes) -> str | None:
    """Return `value` as UTF-8 text, or None if it is not printable text."""
    with suppress(UnicodeDecodeError):
        if min("".join((text := value.decode()).split()), default=" ") >= " ":
            return text
    return None


def _accept_null(decoder: Decoder | None) -> Decoder:
    return lambda value: value if value is None or decoder is None else decoder(value)


def _get_storage_type(data_type: pyarrow.DataType) -> Any:
    if types.is_dictionary(data_type):
        return data_type.value_type
    if isinstance(data_type, pyarrow.JsonType | pyarrow.UuidType | pyarrow.Bool8Type):
        return data_type
    return getattr(data_type, "storage_type", data_type)


def _get_item_feature(feature: Feature) -> Feature:
    """A list is `[item]`, or a `List`, `LargeList` or `Sequence` with a `feature`."""
    if isinstance(feature, list):
        return next(iter(feature), None)
    return feature.get("feature") if get_feature_name(feature) else None


def _get_field_feature(feature: Feature, name: str) -> Feature:
    """Before datasets 4, a `Sequence` of a dict was stored as a struct of lists."""
    if get_feature_name(feature) == "Sequence":
        return [_get_field_feature(feature.get("feature"), name)]
    return feature.get(name) if isinstance(feature, dict) else None
