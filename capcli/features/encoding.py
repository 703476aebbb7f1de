"""Feature computation: a grid per image, a bag per slide, or a bag from a feature file."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from capcli.config.recipe import MAX_BAG_ROWS, Recipe
from capcli.dataset.records import ImageBytes, View
from capcli.errors import ImageError
from capcli.media.bags import Features
from capcli.media.blank_images import is_uniform
from capcli.media.feature_files import compute_features_key, read_features
from capcli.media.images import decode_image, resize_to_square, to_rgb
from capcli.media.slides import open_slide
from capcli.media.view_keys import FileChangedError, read_verified_bytes, verify_slide
from capcli.progress import Reporter
from capcli.runtime.prefetch import prefetch

if TYPE_CHECKING:
    from capcli.features.encoders.encoder import Encoder

ImageSource = View | ImageBytes | Image.Image
FeatureStream = Iterator[Features | ImageError]  # one item per view, in input order

# Pillow loads pixel data lazily, and two threads may receive the same image object.
_PILLOW_LOCK = threading.Lock()


def encode_images(
    views: Sequence[ImageSource], encoder: Encoder, uniform_indices: set[int] | None = None
) -> FeatureStream:
    """Encode each view. The indices of solid-color images are added to `uniform_indices`."""

    def load_image(index: int) -> Image.Image:
        image = _load_image(views[index], encoder.recipe)
        if uniform_indices is not None and is_uniform(image):
            uniform_indices.add(index)
        return image

    for _, grid in encoder.stream(range(len(views)), load_image):
        yield grid if isinstance(grid, ImageError) else Features(grid)


def encode_slides(views: Sequence[View], encoder: Encoder, reporter: Reporter) -> FeatureStream:
    return map(partial(_catch_image_error, partial(_encode_slide_bag, encoder, reporter)), views)


def read_bags(views: Sequence[View], recipe: Recipe) -> FeatureStream:
    return prefetch(
        partial(_catch_image_error, partial(_read_file_bag, recipe)),
        views,
        buffer_size=2,
        thread_count=2,
    )


def load_verified_image(view: View, recipe: Recipe) -> Image.Image:
    """Load the image of `view`, after verifying that the file's bytes still match `view.key`."""
    return _decode_for_recipe(read_verified_bytes(view), view.path, recipe)


def _load_image(source: ImageSource, recipe: Recipe) -> Image.Image:
    if isinstance(source, ImageBytes):
        return _decode_for_recipe(source.data, source.name, recipe)
    if isinstance(source, View):
        return load_verified_image(source, recipe)
    with _PILLOW_LOCK:
        return to_rgb(source, recipe.version)


def _decode_for_recipe(data: bytes, name: object, recipe: Recipe) -> Image.Image:
    def resize_to_input(image: Image.Image) -> Image.Image:
        return Image.fromarray(resize_to_square(image, recipe.image_size, recipe.interpolation))

    return decode_image(data, name, recipe.image_size, recipe.version, resize_to_input)


def _encode_slide_bag(encoder: Encoder, reporter: Reporter, view: View) -> Features:
    """Stream the slide's tissue tiles through `encoder`, retaining one feature row per tile."""
    tile_size, magnification = encoder.recipe.image_size, encoder.recipe.choice.magnification
    assert magnification
    with open_slide(view.path) as slide:
        verify_slide(view, slide)
        tile_span = slide.compute_tile_span(tile_size, magnification)
        corners = slide.find_tissue_tiles(tile_span)
        boxes = ((x, y, x + tile_span, y + tile_span) for x, y in corners.tolist())
        rows = np.empty((len(corners), encoder.recipe.width), np.float16)
        with reporter.task(f"Tiles of {view.path.name}", len(corners)) as advance:
            for i, (_, row) in enumerate(
                encoder.stream(boxes, lambda box: slide.render_region(box, tile_size))
            ):
                if isinstance(row, ImageError):
                    raise row
                rows[i] = row
                advance(1)
    return Features.from_tiles(rows, corners).pool_rows(MAX_BAG_ROWS)


def _read_file_bag(recipe: Recipe, view: View) -> Features:
    bag = read_features(view.path)
    if (width := bag.rows.shape[1]) != recipe.width:
        raise ImageError(view.path, f"has {width:,} features per row, expected {recipe.width:,}")
    if view.key and view.key != compute_features_key(bag):
        raise FileChangedError(view.path)
    return bag.pool_rows(MAX_BAG_ROWS)


def _catch_image_error(
    compute_features: Callable[[View], Features], view: View
) -> Features | ImageError:
    try:
        return compute_features(view)
    except ImageError as error:
        return error
