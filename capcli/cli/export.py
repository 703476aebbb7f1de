"""`capcli export`"""

from typing import Any

from capcli.cli.console import show_fields, show_json
from capcli.cli.info import format_terms
from capcli.cli.options import add_options
from capcli.config.inference import ExportOptions
from capcli.workspace.files import format_size


@add_options(ExportOptions)
def export(explicit_options: dict[str, Any], as_json: bool) -> None:
    """Write one ONNX file that maps pixels to a caption's token ids.

    Example: capcli export --model flickr8k-soft --output captioner.onnx
    """
    from capcli.api.export import export

    result = export(**explicit_options)
    if as_json:
        show_json(result)
        return
    size = result.image_size
    show_fields(
        {
            "File": f"{result.output} ({format_size(result.bytes)})",
            "Input": f"pixels, uint8 (1, {size}, {size}, 3)",
            "Output": "tokens, int64; the vocabulary is in the file's metadata",
            **format_terms(result.terms),
        }
    )
