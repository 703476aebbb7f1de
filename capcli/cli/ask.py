"""`capcli ask`"""

from pathlib import Path
from typing import Any

from capcli.cli.attention_files import plan_attention_paths, write_attention_figure
from capcli.cli.console import (
    escape_unprintable,
    format_ood_note,
    format_truncation_note,
    show_json,
)
from capcli.cli.options import add_options
from capcli.config.decoding import DecodingConfig
from capcli.config.general import RuntimeOptions
from capcli.config.inference import AskOptions
from capcli.config.options import to_list
from capcli.errors import format_truncated_list


@add_options(AskOptions)
def ask(explicit_options: dict[str, Any], as_json: bool) -> None:
    """Answer a question about an image.

    Example: capcli ask room.jpg "what is on the table" --choice lamp --choice books
    """
    from capcli.api.questions import validate_question
    from capcli.outputs.overwrite_guard import Outputs

    options = AskOptions.from_keywords(**explicit_options)
    # Report usage errors before the slow imports.
    validate_question(options.question, options.choice or (), DecodingConfig.from_options(options))
    image, reporter = Path(options.image), options.reporter
    view_paths = [image, *map(Path, options.view or ())]
    outputs = Outputs(view_paths, options.overwrite)
    figure_paths = plan_attention_paths([image.stem], options.attention, outputs)

    from capcli.api.ask import Answerer

    answerer = Answerer.load(
        *to_list(options.model), **options.get_explicit_options(RuntimeOptions)
    )
    answer = answerer.ask(
        view_paths,
        options.question,
        options.choice or (),
        bool(figure_paths),
        **options.get_explicit_options(DecodingConfig),
    )
    if answer.unknown:
        reporter.note(
            "These words are not in the model's vocabulary: "
            f"{format_truncated_list(answer.unknown)}"
        )
    if as_json:
        show_json({"image": image, "question": options.question} | answer.to_json())
    else:
        print(escape_unprintable(answer.text))
        for text, probability in sorted(answer.choices.items(), key=lambda entry: -entry[1]):
            print(f"{probability:6.1%}  {escape_unprintable(text)}")
    if answer.unfamiliar:
        reporter.note(format_ood_note([image.name], 1))
    if answer.is_cut and answerer.predictor.is_pretrained and not options.max_length:
        reporter.note(format_truncation_note("The answer"))
    if answer.attention:
        write_attention_figure(view_paths, answer.attention, figure_paths[0], outputs, reporter)
