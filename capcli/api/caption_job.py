"""The job behind `capcli caption`: captions many cases and writes files incrementally."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from capcli.api.job_output import JobOutput
from capcli.api.job_sidecars import JobSidecars
from capcli.config.decoding import DecodingConfig
from capcli.config.inference import CaptionOptions
from capcli.dataset.records import Record
from capcli.errors import CapcliError, ImageError
from capcli.inference.predictions import Prediction, Query
from capcli.inference.predictor import Predictor
from capcli.outputs.overwrite_guard import Outputs


class CaseResult(NamedTuple):
    """The text of one case, or its error."""

    case: Record
    text: str = ""
    prediction: Prediction | None = None  # None if the text is from an existing sidecar
    error: ImageError | None = None


class CaptionJob:
    """Captions cases in order, and writes `--output` and `--sidecars`.

    The caller must hold `lock_output` for `options.output`.
    """

    def __init__(
        self,
        predictor: Predictor,
        cases: Sequence[Record],
        options: CaptionOptions,
        outputs: Outputs,
        has_file_ids: bool,
    ) -> None:
        self._predictor, self._decoding = predictor, DecodingConfig.from_options(options)
        self._attention = options.attention is not None
        predictor.check_options(self._decoding, self._attention)
        self._sidecars = JobSidecars(cases, options, outputs) if options.sidecars else None
        self._output = None
        if options.output is None:
            self.cases = [case for case in cases if not self._is_sidecar_kept(case)]
            return
        self.cases = list(cases)
        settings = self._describe_settings(options)
        self._output = JobOutput(
            Path(options.output), cases, settings, outputs, options.reporter, has_file_ids
        )
        # The file holds neither attention maps nor alternatives, and unseeded samples must differ.
        is_random = self._decoding.sample and self._decoding.seed is None
        if not (self._attention or self._decoding.count > 1 or is_random):
            self._output.reuse_finished_rows()

    def generate_results(self) -> Generator[CaseResult]:
        """Yield a result for each of `cases`. Close the generator to stop the job."""
        try:
            for index, result in enumerate(self._predict_cases()):
                result = self._apply_sidecar(result)
                yield result  # the caller renders the attention figure before the case is recorded
                if self._output and result.error:
                    self._output.remove_row(index)
                elif self._output:
                    self._output.add_row(index, result.text, result.prediction)
        except BaseException:
            with suppress(CapcliError):  # the journal has the results; report the first error
                if self._output:
                    self._output.write_partial_results()
            raise
        if self._output:
            self._output.write_final_results()

    def _predict_cases(self) -> Iterator[CaseResult]:
        """Run the model only for the cases that have no result yet."""
        known_results = [
            self._find_known_result(index, case) for index, case in enumerate(self.cases)
        ]
        queries = (
            Query(case.paths)
            for case, result in zip(self.cases, known_results, strict=True)
            if result is None
        )
        predictions = self._predictor.predict(queries, self._decoding, self._attention)
        for case, result in zip(self.cases, known_results, strict=True):
            yield result or _create_result(case, next(predictions))

    def _find_known_result(self, index: int, case: Record) -> CaseResult | None:
        if self._sidecars and (error := self._sidecars.get_error(case)):
            return CaseResult(case, error=error)
        if self._output and (prediction := self._output.get_prediction(index)):
            return _create_result(case, prediction)
        return CaseResult(case) if self._is_sidecar_kept(case) else None

    def _apply_sidecar(self, result: CaseResult) -> CaseResult:
        """Write the result's text as the sidecar, or replace it with a kept sidecar's text."""
        case, sidecars = result.case, self._sidecars
        if sidecars is None or result.error:
            return result
        try:
            if not sidecars.is_kept(case) and sidecars.write_text(case, result.text):
                return result
            text = sidecars.read_text(case)
        except ImageError as error:
            return CaseResult(case, error=error)
        return result if text == result.text else CaseResult(case, text)

    def _is_sidecar_kept(self, case: Record) -> bool:
        return self._sidecars is not None and self._sidecars.is_kept(case)

    def _describe_settings(self, options: CaptionOptions) -> dict[str, Any]:
        predictor = self._predictor
        return {
            "models": [model.compute_digest() for model in predictor.models],
            "decoding": self._decoding.apply_defaults(predictor.search_defaults).model_dump(),
            "precision": [options.precision, predictor.runtime.precision],
            "attention": options.attention,
            "version": version("capcli"),
        }


def _create_result(case: Record, prediction: Prediction) -> CaseResult:
    if prediction.error:
        return CaseResult(case, error=prediction.error)
    return CaseResult(case, prediction.best.text, prediction)
