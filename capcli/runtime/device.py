"""Selection of the compute device and the numeric precision."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from capcli.config.recipe import Precision
from capcli.errors import CapcliError, summarize_error
from capcli.progress import SILENT, Reporter
from capcli.runtime.process_group import SINGLE_PROCESS, ProcessGroup


@dataclass(frozen=True)
class Runtime:
    """The device and the precision in which a model runs."""

    device: torch.device
    precision: Precision

    @classmethod
    def select(
        cls,
        device: str = "auto",
        precision: str = "auto",
        process_group: ProcessGroup = SINGLE_PROCESS,
        reporter: Reporter = SILENT,
    ) -> Runtime:
        """Resolve `device` and `precision` to values that every process supports.

        "auto" selects the first usable device of CUDA, MPS and CPU, and bf16 if the hardware
        supports it natively.

        Raises:
            CapcliError: An explicitly requested accelerator is unavailable or unusable.
        """
        device = _select_device(device, process_group, reporter)
        if precision == "auto":
            precision = (
                "bf16" if all(process_group.gather(lambda: _has_native_bf16(device))) else "fp32"
            )
        return cls(torch.device(device), "bf16" if precision == "bf16" else "fp32")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def disable_triton(self) -> AbstractContextManager[object]:
        """Return a context in which torch does not dispatch matrix products to Triton.

        Triton requires a C compiler and the Python headers at run time.
        """
        if self.device.type == "cuda":
            return torch.backends.python_native.triton.disabled()  # type: ignore[attr-defined]
        return nullcontext()

    @contextmanager
    def enter_forward_context(self) -> Iterator[None]:
        """Enable autocast and disable Triton for a forward pass."""
        with self.disable_triton(), self.autocast():
            yield

    def get_rng_modules(self) -> dict[str, Any]:
        """Return the torch modules that hold the device and CPU RNG states, by device type."""
        return {self.device.type: torch.get_device_module(self.device.type), "cpu": torch}

    @contextmanager
    def fork_rng(self, seed: int) -> Iterator[None]:
        """Seed the CPU and device RNGs with `seed`, and restore the caller's states on exit."""
        saved_states = [
            (module, module.get_rng_state()) for module in self.get_rng_modules().values()
        ]
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device.type).manual_seed(seed)
        try:
            yield
        finally:
            for module, state in saved_states:
                module.set_rng_state(state)

    def __str__(self) -> str:
        return f"{self.device.type}, {self.precision}"


def _select_device(requested_device: str, process_group: ProcessGroup, reporter: Reporter) -> str:
    """Return the first device that matches `requested_device` and works on every rank."""
    for device in ("cuda", "mps"):
        if requested_device in ("auto", device):
            failures = process_group.gather(partial(_probe_device, device, process_group))
            failure = next((failure for failure in failures if failure is not None), None)
            if failure is None:
                return device
            if requested_device == device:
                failure = failure or f"torch detects no {device} device."
                raise CapcliError(f"{failure} Use --device cpu.")
            if failure:
                reporter.note(f"{failure} Using the CPU.")
    return "cpu"


def _probe_device(device: str, process_group: ProcessGroup) -> str | None:
    """Return None if `device` works, "" if it is not installed, or else the failure message."""
    is_available = torch.cuda.is_available if device == "cuda" else torch.backends.mps.is_available
    with warnings.catch_warnings(record=True) as caught:  # torch warns of an outdated driver
        warnings.simplefilter("always")
        try:
            if not is_available():
                return (
                    f"The GPU cannot be used: {summarize_error(caught[0].message)}"
                    if caught
                    else ""
                )
            if device == "mps" and process_group.world_size > 1:
                return "Processes under torchrun cannot synchronize gradients on MPS."
            # If this torch build has no kernels for the GPU, only a kernel launch fails.
            probe = torch.ones(2, 2, device=device)
            (probe @ probe).sum().item()
        except RuntimeError as error:
            return (
                f"The GPU cannot be used: {summarize_error(caught[0].message if caught else error)}"
            )
    return None


def _has_native_bf16(device: str) -> bool:
    """Return whether `device` supports bf16 in hardware. Emulated bf16 is slower than fp32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
