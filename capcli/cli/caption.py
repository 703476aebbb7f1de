"""`capcli caption`"""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from capcli.cli.attention_files import plan_attention_paths, write_attention_figure
from capcli.cli.console import (
    escape_unprintable,
    format_ood_note,
    format_truncation_note,
    show_error,
    show_json,
)
from capcli.cli.options import add_options
from capcli.config.decoding import DecodingConfig
from capcli.config.general import RuntimeOptions
from capcli.config.inference import CaptionOptions
from capcli.config.options import to_list

if TYPE_CHECKING:
    from capcli.api.caption_job import CaseResult
    from capcli.cli.inputs import ResolvedInputs
    from capcli.outputs.overwrite_guard import Outputs


@add_options(CaptionOptions)
def caption(explicit_options: dict[str, Any], as_json: bool) -> None:
    """Caption images, or write one report per case. With --output, an interrupted job resumes.

    Example: capcli caption photos/ --beam 5 --output captions.csv
    """
    from capcli.cli.inputs import resolve_inputs
    from capcli.outputs.journal import lock_output
    from capcli.outputs.overwrite_guard import Outputs, check_writable_location
    from capcli.outputs.results_file import check_results_format

    options = CaptionOptions.from_keywords(**explicit_options)
    DecodingConfig.from_options(options)  # fail before the slow imports
    if not options.sidecars:
        options.reject_options(["overwrite_sidecars"], "needs --sidecars")
    with resolve_inputs(options) as inputs, ExitStack() as locks:
        input_paths = [*inputs.arguments, *(path for case in inputs.cases for path in case.paths)]
        outputs = Outputs(
            [*input_paths, *to_list(options.model), options.encoder_weights], options.overwrite
        )
        if options.output is not None:
            check_results_format(output := Path(options.output))
            check_writable_location(output)
            locks.enter_context(lock_output(output))
            outputs.check_path(output)
        _run_job(inputs, options, outputs, as_json)


def _run_job(
    inputs: ResolvedInputs, options: CaptionOptions, outputs: Outputs, as_json: bool
) -> None:
    from capcli.annotations.input_paths import filter_by_input_type
    from capcli.api.caption import Captioner
    from capcli.api.caption_job import CaptionJob
    from capcli.media.views import is_source_name

    predictor = Captioner.load(
        *to_list(options.model), **options.get_explicit_options(RuntimeOptions)
    ).predictor
    cases, reporter = inputs.cases, options.reporter
    if not inputs.uses_case_ids:
        cases = filter_by_input_type(cases, predictor.input_type, inputs.arguments, reporter)
    job = CaptionJob(predictor, cases, options, outputs, has_file_ids=not inputs.uses_case_ids)
    names = (str(case.id) for case in job.cases)
    stems = (name.rpartition(".")[0] if is_source_name(name) else name for name in names)
    figure_paths = plan_attention_paths(stems, options.attention, outputs)

    case_count, failure_count, truncated_count, ood_ids = len(job.cases), 0, 0, []
    with (
        closing(job.generate_results()) as results,
        reporter.task("Captioning", case_count) as advance,
    ):
        for index, result in enumerate(results):
            advance(1)
            if result.error:
                show_error(result.error)
                failure_count += 1
                continue
            _show_result(result, inputs, as_json, options.count > 1)
            if prediction := result.prediction:
                truncated_count += prediction.best.is_cut
                ood_ids += [result.case.id] if prediction.unfamiliar else []
                if attention := prediction.best.attention:
                    write_attention_figure(
                        result.case.paths, attention, figure_paths[index], outputs, reporter
                    )
    if ood_ids:
        reporter.note(format_ood_note(ood_ids, case_count))
    if truncated_count and predictor.is_pretrained and not options.max_length:
        reporter.note(format_truncation_note(f"{truncated_count:,} of {case_count:,} captions"))
    if failure_count:
        raise typer.Exit(1)


def _show_result(
    result: CaseResult, inputs: ResolvedInputs, as_json: bool, with_log_prob: bool
) -> None:
    case = result.case
    image = case.image if case.id != "stdin" or not inputs.is_single_input else "-"
    sidecar_fields: dict[str, Any] = {"caption": result.text, "log_prob": None, "unfamiliar": None}
    for fields in result.prediction.to_json() if result.prediction else [sidecar_fields]:
        if as_json:
            case_fields = {"id": case.id, "images": case.paths} if inputs.uses_case_ids else {}
            show_json({"image": image} | case_fields | fields)
        else:
            cells = [] if inputs.is_single_input else [case.id if inputs.uses_case_ids else image]
            cells.append(fields["caption"])
            if with_log_prob:
                cells.append(f"{fields['log_prob']:.2f}" if result.prediction else "")
            print("\t".join(map(escape_unprintable, cells)), flush=True)
