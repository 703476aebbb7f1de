"""Batched inference of a frozen network on a stream of images."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from PIL import Image

from capcli.errors import CapcliError, ImageError
from capcli.features.encoders.batch_norm_folding import fold_batch_norms
from capcli.features.encoders.network import GridNetwork
from capcli.media.images import resize_to_square
from capcli.runtime.device import Runtime
from capcli.runtime.prefetch import prefetch


class Encoder:
    """A frozen network that is optimized for inference.

    It modifies `network` in place: it folds batch norms and applies the runtime's device and
    precision.
    """

    def __init__(self, network: GridNetwork, runtime: Runtime) -> None:
        self.recipe, self._device = (
            network.recipe.copy_with_precision(runtime.precision),
            runtime.device,
        )
        self._runtime = runtime
        dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
        network.backbone = fold_batch_norms(network.backbone, network.probe).to(dtype)
        self._network = network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # On a CPU, small batches fit in the processor cache.
        pixels_per_batch = (8 if self._device.type == "cpu" else 64) * 224**2
        self._batch_size = max(1, pixels_per_batch // self.recipe.image_size**2)

    @torch.inference_mode()
    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Map uint8 `pixels` (B, size, size, 3) to float16 features (B, L, D)."""
        with self._runtime.disable_triton():
            features = self._network(torch.from_numpy(pixels).to(self._device)).half().contiguous()
        if not features.isfinite().all():
            raise CapcliError(
                f"{self.recipe.choice.encoder} produces values that are not finite in float16. "
                "Choose another encoder."
            )
        return features.cpu().numpy()

    def stream[Source](
        self, sources: Iterable[Source], load_image: Callable[[Source], Image.Image]
    ) -> Iterator[tuple[Source, np.ndarray | ImageError]]:
        """Yield each source with its grid (L, D) or error, in order. Threads prefetch images."""

        def load_pixels(source: Source) -> np.ndarray | ImageError:
            try:
                return resize_to_square(
                    load_image(source), self.recipe.image_size, self.recipe.interpolation
                )
            except ImageError as error:
                return error

        thread_count = min(16, os.cpu_count() or 1)
        loaded_images = prefetch(
            lambda source: (source, load_pixels(source)),
            sources,
            2 * self._batch_size,
            thread_count,
        )
        while batch := list(islice(loaded_images, self._batch_size)):
            readable = [pixels for _, pixels in batch if not isinstance(pixels, ImageError)]
            grids = iter(self.encode(np.stack(readable)) if readable else ())
            for source, pixels in batch:
                yield source, pixels if isinstance(pixels, ImageError) else next(grids)
