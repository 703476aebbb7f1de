"""Process-wide settings, which only the CLI may change."""

import atexit
import gc
import io
import os
import sys
import warnings

from capcli.errors import CapcliError
from capcli.runtime.allocator import retain_freed_memory

_STDERR_DESCRIPTOR = 2


def is_debug_enabled() -> bool:
    """Return whether CAPCLI_DEBUG requests tracebacks in place of error messages."""
    return os.environ.get("CAPCLI_DEBUG", "") not in ("", "0")


def set_up_process() -> None:
    gc.set_threshold(100_000)  # reading annotations allocates many objects and no cycles
    if not is_debug_enabled():
        atexit.register(_skip_last_collection)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # capcli has its own limit
    warnings.filterwarnings("ignore", module="pydicom")  # its warnings quote header values
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed, as by `>&-`
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption in any script, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8")
    retain_freed_memory()


def flush_stdout() -> None:
    """Flush stdout while a write error can still be reported, and set the exit status."""
    try:
        sys.stdout.flush()
    except OSError as error:
        # The interpreter would flush the same buffer at shutdown, and exit with status 120.
        _redirect_to_null(sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # the reader has exited, as `head` does
            sys.exit(1)
        raise CapcliError(f"Cannot write to stdout: {error.strerror}.") from error


def _skip_last_collection() -> None:
    """Skip the garbage collection at shutdown, which takes a second once torch is imported."""
    gc.freeze()
    if "triton" in sys.modules:  # it would report its frozen objects as leaks
        _redirect_to_null(_STDERR_DESCRIPTOR)


def _redirect_to_null(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
