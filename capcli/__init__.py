"""Image captioning: preprocess, train, caption, evaluate. docs/python-api.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capcli.api.ask import Answerer
    from capcli.api.caption import Captioner
    from capcli.api.compare import compare
    from capcli.api.evaluate import evaluate
    from capcli.api.export import export
    from capcli.api.preprocess import preprocess
    from capcli.api.score import score
    from capcli.api.train import train
    from capcli.errors import CapcliError
    from capcli.progress import Reporter

__all__ = [
    "Answerer",
    "CapcliError",
    "Captioner",
    "Reporter",
    "compare",
    "evaluate",
    "export",
    "preprocess",
    "score",
    "train",
]

# Imported on first use, so that `--help` and `score` do not pay the cost of importing torch.
_MODULES = {
    "Answerer": "api.ask",
    "CapcliError": "errors",
    "Captioner": "api.caption",
    "Reporter": "progress",
    "compare": "api.compare",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "preprocess": "api.preprocess",
    "score": "api.score",
    "train": "api.train",
}


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'capcli' has no attribute {name!r}")
    return getattr(import_module(f"capcli.{_MODULES[name]}"), name)
