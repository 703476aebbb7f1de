"""`Captioner`: captions for image files, directories and images in memory."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeGuard, cast, overload

import numpy as np
from PIL import Image

from capcli.annotations.input_paths import create_image_cases, filter_by_input_type
from capcli.api.keywords import expand_method_options
from capcli.api.loading import PredictorWrapper
from capcli.config.decoding import DecodingConfig
from capcli.config.inference import CaptionKeywords, StreamKeywords
from capcli.config.options import Options, PathLike
from capcli.config.task import CAPTIONS
from capcli.errors import UsageError
from capcli.inference.predictions import CaseInput, Prediction, Query, is_image_collection
from capcli.media.in_memory import RawImage
from capcli.workspace.layout import STARTER_PATH


class _CaptionOverloads[**Keywords](Protocol):
    """The type of `Captioner.caption`: one image gives a string, and several give a list.

    Strings, bytes and files are iterable too, so the order of the overloads matters.
    """

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, images: PathLike | np.ndarray, *_: Keywords.args, **__: Keywords.kwargs
    ) -> str | Any: ...  # a list for a directory or a batch
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, images: Image.Image | RawImage, *_: Keywords.args, **__: Keywords.kwargs
    ) -> str: ...
    @overload
    def __call__(
        self, images: Iterable[Any], *_: Keywords.args, **__: Keywords.kwargs
    ) -> list[str]: ...


def _expand_caption_options[**Keywords, OptionsType: Options](
    options_class: Callable[Keywords, OptionsType],
) -> Callable[[Any], _CaptionOverloads[Keywords]]:
    """Apply `expand_method_options`, and give the method the type `_CaptionOverloads`."""
    return cast(Any, expand_method_options(options_class))


class Captioner(PredictorWrapper):
    """A captioning model or an ensemble, loaded once for any number of images."""

    task, fallback = CAPTIONS, STARTER_PATH

    @_expand_caption_options(CaptionKeywords)
    def caption(
        self, images: CaseInput | Iterable[CaseInput], options: CaptionKeywords
    ) -> str | list[str]:
        """Return the best caption of one image, or a list for a directory or several images.

        Args:
            images: A path, bytes, a binary file object, a Pillow image or a NumPy array; or an
                iterable of those, in which a nested list is the views of one case. A directory
                expands to the images below it, in name order.
            case: As `--case`: each directory is one case, or all other inputs together are one.

        Raises:
            CapcliError: An image is unreadable, or an option is invalid.
        """
        queries = self._create_queries(images, options.case)
        predictions = self.predictor.predict(queries, DecodingConfig.from_options(options))
        texts = [prediction.best.text for prediction in predictions]
        is_list = is_image_collection(images) or (_is_directory(images) and not options.case)
        return texts if is_list else texts[0]

    @expand_method_options(StreamKeywords)
    def stream(
        self, images: CaseInput | Iterable[CaseInput], options: StreamKeywords
    ) -> Iterator[Prediction]:
        """Yield one `Prediction` per input, in order. An unreadable image sets its `error`.

        Args:
            images: As for `caption`.
            case: As for `caption`.
            attention: Whether to include attention maps in each caption.
        """
        queries = self._create_queries(images, options.case)
        return self.predictor.predict(
            queries, DecodingConfig.from_options(options), options.attention
        )

    def _create_queries(self, images: Any, as_cases: bool) -> Iterator[Query]:
        subjects = images if is_image_collection(images) else [images]
        if as_cases:
            yield from map(Query, _group_into_cases(list(subjects)))
            return
        for subject in subjects:
            if _is_directory(subject):
                arguments = [Path(subject)]
                cases = create_image_cases(arguments, self._reporter)
                for case in filter_by_input_type(
                    cases, self.predictor.input_type, arguments, self._reporter
                ):
                    yield Query(case.image)
            else:
                yield Query(subject)


def _group_into_cases(subjects: list[Any]) -> list[Any]:
    is_case = [_is_directory(subject) or is_image_collection(subject) for subject in subjects]
    if all(is_case):
        return subjects
    if any(is_case):
        raise UsageError("case=True takes the images of one case, or a directory or list per case.")
    return [subjects]


def _is_directory(value: object) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike) and os.path.isdir(value)  # noqa: PTH112
