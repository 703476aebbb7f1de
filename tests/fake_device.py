"""A simulated GPU whose tensors hold real values and reject what the real device rejects.

torch's FakeTensor holds no values, so it cannot run decoding or a backward pass in these tests.
These tensors are on the meta device for torch's C++ code, and on the simulated device for Python
code.
"""

from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.resources import files
from unittest.mock import patch

import torch
import torch._dynamo  # cannot be imported while `Generator` is patched
import transformers
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")
_OPS_ACCEPTING_HOST_INDICES = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=META,
        )
        tensor.cpu_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} received a fake device tensor on another thread")


@contextmanager
def simulate_device(device_type):
    """Simulate a device of `device_type`. Yield the set of operator names executed on it."""
    executed_ops, generator_class = set(), torch.Generator
    module = torch.get_device_module(device_type)
    with ExitStack() as stack:
        for owner, name, value in (
            (
                torch.cuda if device_type == "cuda" else torch.backends.mps,
                "is_available",
                lambda: True,
            ),
            (module, "get_rng_state", lambda *_: torch.get_rng_state()),
            (torch, "Generator", lambda device=None: generator_class()),
            (torch.cuda, "is_bf16_supported", lambda **_: False),
            (torch.accelerator, "current_accelerator", lambda **_: None),
            (module, "set_rng_state", lambda _: None),
            (module, "manual_seed", lambda _: None),
            (torch.Tensor, "pin_memory", lambda tensor: tensor),
        ):
            stack.enter_context(patch.object(owner, name, value))
        from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__
        stack.enter_context(
            patch.object(
                transformers.PreTrainedModel,
                "from_pretrained",
                classmethod(_wrap_without_dispatch_modes(from_pretrained)),
            )
        )
        stack.enter_context(_DeviceAliasMode(device_type))
        stack.enter_context(_KernelSimulationMode(device_type, executed_ops))
        yield executed_ops


def _wrap_without_dispatch_modes(function):
    """Bypass the simulation, because transformers constructs models on the real meta device."""

    def call_function(*arguments, **keywords):
        with _disable_current_modes():
            return function(*arguments, **keywords)

    return call_function


class _DeviceAliasMode(TorchFunctionMode):
    def __init__(self, device_type):
        super().__init__()
        self.device = torch.device(device_type)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(getattr(function, "__self__", None), "__name__", None)
        if args and isinstance(args[0], FakeDeviceTensor):
            if name == "device":
                return self.device
            if name in ("is_cuda", "is_mps", "is_meta"):
                return name == f"is_{self.device.type}"
            if function is torch.Tensor.__setitem__ and not isinstance(args[2], torch.Tensor):
                # C++ would put the value and any list of indices on meta, losing their data.
                index = args[1] if isinstance(args[1], tuple) else (args[1],)
                index = tuple(
                    torch.tensor(item) if isinstance(item, list) else item for item in index
                )
                args = args[0], index, torch.tensor(args[2], dtype=args[0].dtype)
            if function is torch.Tensor.tolist:
                return args[0].cpu_values.tolist()
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs or {})
        args, kwargs = tree_map(self._replace_device_with_meta, (args, kwargs or {}))
        if function is torch.tensor and kwargs.get("device") == META:
            return function(*args, **kwargs | {"device": CPU}).to(META)
        return function(*args, **kwargs)

    def _replace_device_with_meta(self, value):
        return (
            META
            if isinstance(value, str | torch.device) and str(value) == str(self.device)
            else value
        )


class _KernelSimulationMode(TorchDispatchMode):
    def __init__(self, device_type, executed_ops):
        super().__init__()
        self.device_type, self.executed_ops = device_type, executed_ops

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is aten.to.device:  # not decomposed in inference mode; `device` is positional
            function, args, kwargs = (
                aten._to_copy.default,
                args[:1],
                {"device": args[1], "dtype": args[2]},
            )
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        device_tensors = [item for item in tensors if isinstance(item, FakeDeviceTensor)]
        target = kwargs.get("device") or (META if device_tensors else CPU)
        if device_tensors:
            self._check_supported(
                function, args, [item for item in tensors if not isinstance(item, FakeDeviceTensor)]
            )
        cpu_args, cpu_kwargs = tree_map(
            lambda item: getattr(item, "cpu_values", item), (args, kwargs)
        )
        result = function(*cpu_args, **cpu_kwargs | ({"device": CPU} if "device" in kwargs else {}))
        if function._schema.is_mutable and result is not None and result is cpu_args[0]:
            if device_tensors and torch.Tag.inplace_view in function.tags:  # such as squeeze_
                return return_and_correct_aliasing(function, args, kwargs, FakeDeviceTensor(result))
            return args[0]
        return tree_map(self._wrap_tensor, result) if target == META else result

    def _wrap_tensor(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if self.device_type == "mps" and value.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        with torch.inference_mode(False):  # required to be a view of a parameter
            return FakeDeviceTensor(value)

    def _check_supported(self, function, args, host_tensors):
        name = function.name().removeprefix("aten::")
        self.executed_ops.add(name)
        allows_mixed_devices = function is aten.copy_.default or (
            function in _OPS_ACCEPTING_HOST_INDICES and isinstance(args[0], FakeDeviceTensor)
        )
        assert not any(tensor.is_meta for tensor in host_tensors), name
        if any(tensor.ndim for tensor in host_tensors) and not allows_mixed_devices:
            raise RuntimeError(f"{name} got tensors on two devices")
        if name in _find_unsupported_operators(self.device_type.upper()):
            raise NotImplementedError(f"{name} has no {self.device_type} kernel")
        if (
            self.device_type == "mps"
            and name == "_adaptive_avg_pool2d"
            and args[0].shape[-1] % args[1][-1]
        ):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")
        is_outer_product = name == "bmm" and args[0].shape[2] == 1
        triton = torch.backends.python_native.triton
        if self.device_type == "cuda" and is_outer_product and triton.enabled:
            raise RuntimeError("Failed to find C compiler")


@cache
def _find_unsupported_operators(backend):
    """Return the operators that have no `backend` kernel in torch's native_functions.yaml."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), yaml.CSafeLoader)
    entries_by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def has_kernel(entry):
        keys = [
            key.strip() for key_list in entry.get("dispatch", ()) for key in key_list.split(",")
        ]
        if backend in keys or any(key.startswith("Composite") for key in keys):
            return True
        if "structured_delegate" in entry:
            return has_kernel(entries_by_name[entry["structured_delegate"]])
        return not keys or ("ufunc_inner_loop" in entry and backend == "CUDA")

    return {name for name, entry in entries_by_name.items() if not has_kernel(entry)}
