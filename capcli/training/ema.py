"""An exponential moving average (EMA) of the weights, which training validates and saves."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

_WINDOW_FRACTION = 0.1  # window / completed steps; relative, to suit runs of any length


class EMA:
    """An exponential moving average of the weights, whose window grows with the step count."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._weights = [parameter.detach() for parameter in parameters]
        self.values = [weight.clone() for weight in self._weights]

    def update(self, completed_steps: int) -> None:
        decay = 1 - 1 / (1 + _WINDOW_FRACTION * completed_steps)
        get_ema_multi_avg_fn(decay)(self.values, self._weights, None)

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Load the averaged weights into the model, and restore the current weights on exit."""
        current_weights = [weight.clone() for weight in self._weights]
        self._load_weights(self.values)
        try:
            yield
        finally:
            self._load_weights(current_weights)

    def _load_weights(self, values: Sequence[Tensor]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.copy_(value)
