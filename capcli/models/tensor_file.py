"""Safetensors files with a JSON header, a format version and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from capcli.errors import CapcliError, DamagedFileError
from capcli.workspace.files import check_format_version, write_atomically

FORMAT_VERSION = 3


def write_tensors(path: Path, file_type: str, header: Any, tensors: Mapping[str, Tensor]) -> None:
    """Atomically write `tensors`, with `header` as JSON under the metadata key `file_type`."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header_json = json.dumps(header)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        file_type: header_json,
        "checksum": _compute_checksum(header_json, cpu_tensors),
    }
    write_atomically(path, save(cpu_tensors, metadata))


def read_tensors(path: Path, file_type: str) -> tuple[Any, dict[str, Tensor]]:
    """Return the header and the tensors, after verifying the format version and the checksum."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if file_type not in metadata or "format_version" not in metadata:
                raise CapcliError(f"{path} is not a capcli {file_type} file.")
            check_format_version(path, int(metadata["format_version"]), FORMAT_VERSION)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata.get("checksum") != _compute_checksum(metadata[file_type], tensors):
            raise ValueError("its checksum does not match")
    except (SafetensorError, ValueError) as error:
        raise DamagedFileError(
            f"{path} is damaged, or is not a capcli {file_type} file ({error}). "
            "Restore it from a copy, or train again."
        ) from error
    return json.loads(metadata[file_type]), tensors


def _compute_checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(name.encode(), checksum)
        if tensor.numel():  # an empty tensor can have stride 0, which `view` rejects
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
