"""Model loading for `Captioner` and `Answerer`."""

from collections.abc import Iterable
from typing import ClassVar, Self

from capcli.config.general import RuntimeOptions
from capcli.config.options import PathLike, to_list
from capcli.config.task import Task
from capcli.features.provider import Environment
from capcli.inference.predictor import Predictor
from capcli.progress import SILENT, Reporter
from capcli.workspace.layout import ModelSource


class PredictorWrapper:
    """Base class that loads and holds the `Predictor` of one task."""

    task: ClassVar[Task]
    fallback: ClassVar[ModelSource]  # used if the workspace has no model for the task

    def __init__(self, predictor: Predictor, reporter: Reporter = SILENT) -> None:
        self.predictor, self._reporter = predictor, reporter

    @classmethod
    def load(
        cls,
        *models: PathLike | Iterable[PathLike],
        encoder_weights: PathLike | None = None,
        device: str = "auto",
        precision: str = "auto",
        workspace: PathLike | None = None,
        reporter: Reporter = SILENT,
    ) -> Self:
        """Load one model, or several as an ensemble.

        Args:
            models: Values as for `--model`. Defaults to the most recent model, then `fallback`.
            encoder_weights: As `--encoder-weights`.
            device: As `--device`.
            precision: As `--precision`.
            workspace: The workspace in which run names are resolved.
            reporter: Receives notes and progress.

        Raises:
            CapcliError: A model is missing, damaged or incompatible, or an option is invalid.
        """
        options = RuntimeOptions.from_keywords(
            encoder_weights=encoder_weights,
            device=device,
            precision=precision,
            workspace=workspace,
            reporter=reporter,
        )
        environment, names = (
            Environment.from_options(options),
            [name for model in models for name in to_list(model)],
        )
        paths = environment.workspace.find_models(names, reporter, cls.task, fallback=cls.fallback)
        return cls(Predictor.load(paths, environment, cls.task), reporter)
