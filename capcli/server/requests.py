"""Parses a request into images and options, and describes that format in OpenAPI."""

from typing import Any

from starlette.datastructures import UploadFile
from starlette.requests import Request

from capcli.config.inference import AnswerOptions, StreamOptions
from capcli.config.options import Options
from capcli.dataset.records import ImageBytes
from capcli.errors import UsageError
from capcli.limits import MAX_REQUEST_BEAM, MAX_REQUEST_TOKENS, MAX_REQUEST_VIEWS
from capcli.media.images import check_image

_OPTION_LIMITS = dict.fromkeys(("beam", "count", "groups"), MAX_REQUEST_BEAM)
_OPTION_LIMITS |= dict.fromkeys(("min_length", "max_length"), MAX_REQUEST_TOKENS)
_OPTION_DESCRIPTIONS = {
    "question": "The question.",
    "choices": "A candidate answer. Repeat it for each choice; the model selects one.",
    "attention": "Include a thumbnail of the image, and one attention map per word.",
    "case": "Treat the form's files as the views of one case. By default each file gets a result.",
}


class RequestOptions(Options):
    """The options that both routes accept."""

    case: bool = False


class CaptionRequestOptions(RequestOptions, StreamOptions):
    """The options of `POST /caption`."""


class AskRequestOptions(RequestOptions, AnswerOptions):
    """The options of `POST /ask`."""


async def read_request[OptionsType: RequestOptions](
    request: Request, options_class: type[OptionsType]
) -> tuple[list[list[ImageBytes]], OptionsType]:
    """Return the views of each case, and the options from the query string and the form.

    The body is one image or a form of files. Each file is a case unless `case` is set.
    """
    fields, images = request.query_params.multi_items(), []
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form(max_files=MAX_REQUEST_VIEWS, max_fields=100) as form:
            for name, value in form.multi_items():
                if isinstance(value, UploadFile):
                    images.append(ImageBytes(await value.read(), (value.filename or name)[:200]))
                else:
                    fields.append((name, value))
    elif body := await request.body():
        images.append(ImageBytes(body, "-"))
    if not images:
        raise UsageError(
            "Send an image's bytes as the body, or as a file in a form. No path or URL is read."
        )
    options = _parse_options(fields, options_class)
    for image in images:
        check_image(image.data, image.name)
    return [images] if options.case else [[image] for image in images], options


def describe_request(options_class: type[Options]) -> dict[str, Any]:
    binary = {"type": "string", "format": "binary"}
    form = {"type": "object", "properties": {"image": binary}, "required": ["image"]}
    content = {"image/*": {"schema": binary}, "multipart/form-data": {"schema": form}}
    parameters = []
    for name, schema in options_class.model_json_schema()["properties"].items():
        option_help = options_class.get_help(name)
        parameters.append(
            {
                "name": "choice" if name == "choices" else name,
                "in": "query",
                "required": options_class.model_fields[name].is_required(),
                "description": option_help.text if option_help else _OPTION_DESCRIPTIONS[name],
                "schema": schema
                | ({"maximum": _OPTION_LIMITS[name]} if name in _OPTION_LIMITS else {}),
            }
        )
    return {"parameters": parameters, "requestBody": {"required": True, "content": content}}


def _parse_options[OptionsType: Options](
    fields: list[tuple[str, str]], options_class: type[OptionsType]
) -> OptionsType:
    values: dict[str, Any] = {}
    for raw_name, value in fields:
        name = raw_name.replace("-", "_")
        if name in ("choice", "choices"):
            values.setdefault("choices", []).append(value)
        elif name in values or name not in options_class.model_fields:
            raise UsageError(f"The option {raw_name[:40]!r} is unknown, or repeated.")
        else:
            values[name] = value
    options = options_class.from_keywords(**values)
    for name, limit in _OPTION_LIMITS.items():
        if (getattr(options, name, None) or 0) > limit:
            raise UsageError(f"The option {name} must be at most {limit:,} on this server.")
    if len(values.get("choices", ())) > MAX_REQUEST_BEAM:
        raise UsageError(f"This server accepts at most {MAX_REQUEST_BEAM} choices.")
    return options
