"""Selects and loads the server's models."""

from contextlib import suppress
from typing import NamedTuple

from capcli.api.ask import Answerer
from capcli.api.caption import Captioner
from capcli.config.decoding import DecodingConfig
from capcli.config.inference import ServeOptions
from capcli.config.options import to_list
from capcli.config.task import CAPTIONS, QUESTIONS
from capcli.errors import CapcliError, UsageError
from capcli.features.provider import Environment
from capcli.inference.predictor import Predictor
from capcli.models.loading import load_model
from capcli.workspace.layout import STARTER_PATH


class ServedModels(NamedTuple):
    captioner: Captioner | None
    answerer: Answerer | None
    prompt: str | None = None  # the default for caption requests


def load_models(options: ServeOptions) -> ServedModels:
    """Load `options.model`. The default is the most recent model per task, then the starter."""
    environment, names = Environment.from_options(options), to_list(options.model)
    workspace, reporter = environment.workspace, options.reporter
    paths = workspace.find_models(names, reporter) if names else []
    for task in () if names else (CAPTIONS, QUESTIONS):
        with suppress(CapcliError):
            paths += workspace.find_models([], reporter, task)
    paths = paths or workspace.find_models([], reporter, fallback=STARTER_PATH)
    models = [load_model(path, environment) for path in paths]
    if input_types := {model.header.recipe.input_type for model in models} - {"images"}:
        raise UsageError(
            f"The server takes images, and this model reads {input_types.pop()}. "
            "Use `capcli caption`."
        )
    pretrained = [model for model in models if model.base][:1]  # supports both tasks
    caption_predictor, answer_predictor = (
        Predictor.from_models(task_models, environment, task)
        if (task_models := [model for model in models if model.task is task] or pretrained)
        else None
        for task in (CAPTIONS, QUESTIONS)
    )
    if predictor := caption_predictor or answer_predictor:
        predictor.check_options(DecodingConfig.from_options(options))
    captioner = Captioner(caption_predictor) if caption_predictor else None
    return ServedModels(
        captioner, Answerer(answer_predictor) if answer_predictor else None, options.prompt
    )
