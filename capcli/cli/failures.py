"""Translation of exceptions into an error message and an exit status."""

import re
from collections.abc import Collection
from typing import NamedTuple

from capcli.errors import CapcliError, UsageError, summarize_error

# torch raises RuntimeError for both conditions, with a different message on each device.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")
_GPU_FAILURE = re.compile(r"CUDA|CUBLAS|cuDNN|NCCL|\bMPS")
_MEMORY_FLAGS = ("--batch-size", "--beam", "--image-size", "--limit")


class Failure(NamedTuple):
    message: str
    exit_status: int = 1


def describe_failure(error: Exception, command_flags: Collection[str]) -> Failure | None:
    """Describe an expected `error`, advising only `command_flags`. Return None for a bug."""
    if isinstance(error, CapcliError | OSError):
        return Failure(str(error), 2 if isinstance(error, UsageError) else 1)
    if type(error) is MemoryError and str(error):
        return Failure(f"Out of memory. {error}")
    is_runtime_error = isinstance(error, RuntimeError)
    if isinstance(error, MemoryError) or (is_runtime_error and _OUT_OF_MEMORY.search(str(error))):
        flags = " or ".join(flag for flag in _MEMORY_FLAGS if flag in command_flags)
        return Failure(f"Out of memory. Lower {flags}." if flags else "Out of memory.")
    if is_runtime_error and _GPU_FAILURE.search(str(error)):
        advice = " --device cpu avoids it." if "--device" in command_flags else ""
        return Failure(f"The GPU failed: {summarize_error(error)}{advice}")
    return None
