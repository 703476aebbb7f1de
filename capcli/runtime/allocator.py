"""glibc allocator tuning. It affects the whole process, so only the CLI enables it."""

import ctypes
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_is_tuned = False


def retain_freed_memory() -> None:
    """Configure glibc to reuse freed memory instead of returning it to the kernel.

    By default each large tensor is unmapped when freed, which causes page faults on every step.
    """
    global _is_tuned
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_MAX, 0)
        _is_tuned = True


def set_mmap_threshold(size: int) -> None:
    """Allocate blocks of at least `size` bytes with mmap, so that freeing them releases memory.

    This limits `retain_freed_memory`, under which a deep model fragments the heap by gigabytes. It
    has no effect unless that function was called.
    """
    if _is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, size)
