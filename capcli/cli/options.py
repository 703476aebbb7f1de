"""Converts the options classes of `capcli.config` to typer parameters."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from capcli.cli.console import ConsoleReporter
from capcli.config.options import Help, Options, PathLike
from capcli.errors import UsageError

Command = Callable[..., None]

_CONSTRAINT_LABELS = {
    "ge": "at least",
    "gt": "above",
    "le": "at most",
    "lt": "below",
    "multiple_of": "a multiple of",
}
_NON_REPEATABLE_OPTIONS = {
    "predictions",
    "references",
    "output",
    "report",
    "attention",
    "images",
    "model",
}
_NON_REPEATABLE_OPTIONS |= {
    "karpathy",
    "config",
    "start_from",
    "group_by",
    "split",
    "metrics",
    "by",
    "sheet",
    "plot",
}


class RepeatCheckingCommand(TyperCommand):
    """Rejects a repeated option that names a file or column. For others, the last value wins."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, parsed_parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parsed_parameters).items():
            name = parameter.name or ""
            is_non_repeatable = name in _NON_REPEATABLE_OPTIONS or name.endswith("_column")
            if count > 1 and is_non_repeatable and not parameter.multiple:
                raise UsageError(f"{parameter.opts[0]} takes one value, but got {count}.")
        return super().parse_args(ctx, args)


def add_options(*groups: type[Options], json: bool = True) -> Callable[[Command], Command]:
    """Return a decorator that adds the flags of `groups` to a command's own parameters.

    The command receives `explicit_options`: the options that the user set, and `reporter`.
    If `json` is true, it also gets the `--json` flag as `as_json`.
    """

    def decorate_command(command: Command) -> Command:
        declared_parameters = inspect.signature(command).parameters
        command_parameters = [
            parameter
            for name, parameter in declared_parameters.items()
            if name not in ("explicit_options", "as_json")
        ]
        fields = {
            parameter.name: parameter
            for group in groups
            for parameter in _generate_parameters(group)
        }
        if json:
            flag = typer.Option(
                "--json", help="Print the result as JSON.", rich_help_panel="General"
            )
            command_parameters.append(
                _create_keyword_parameter("as_json", Annotated[bool, flag], False)
            )

        def run_command(**values: Any) -> None:
            field_values = {name: values.pop(name) for name in fields}
            explicit_options = {
                name: value
                for name, value in field_values.items()
                if value is not None and value is not False
            }
            command(explicit_options=explicit_options | {"reporter": ConsoleReporter()}, **values)

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in (*fields.values(), *command_parameters)
        ]
        run_command.__name__, run_command.__doc__ = command.__name__, command.__doc__
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return decorate_command


def _generate_parameters(options_class: type[Options]) -> Iterator[inspect.Parameter]:
    """Yield one parameter per option, in MRO order. An omitted option is None or False."""
    seen_names = set()
    for group in options_class.__mro__:
        for name in inspect.get_annotations(group):
            if name not in seen_names and (option_help := options_class.get_help(name)):
                seen_names.add(name)
                yield _create_parameter(
                    name, options_class.model_fields[name], option_help, vars(group).get("panel")
                )


def _create_parameter(
    name: str, field: FieldInfo, option_help: Help, panel: str | None
) -> inspect.Parameter:
    value_type = _get_cli_type(field, option_help)
    displayed_default = option_help.default
    if (
        displayed_default is None
        and value_type is not bool
        and not field.is_required()
        and field.default is not None
    ):
        displayed_default = str(field.default)
    settings: dict[str, Any] = {
        "help": _append_range(option_help.text, field),
        "show_default": displayed_default or False,
    }
    if field.kw_only is False and not option_help.flags:
        if field.is_required():
            return _create_keyword_parameter(
                name, Annotated[value_type, typer.Argument(**settings)], inspect.Parameter.empty
            )
        return _create_keyword_parameter(
            name, Annotated[value_type | None, typer.Argument(**settings)], None
        )
    flags = option_help.flags or (Options.get_flag(name),)
    option = typer.Option(*flags, rich_help_panel=panel, **settings)
    if value_type is bool:
        return _create_keyword_parameter(name, Annotated[bool, option], False)
    return _create_keyword_parameter(name, Annotated[value_type | None, option], None)


def _get_cli_type(field: FieldInfo, option_help: Help) -> Any:
    if option_help.cli_type:
        return option_help.cli_type
    if option_help.choices:
        return Literal[tuple(option_help.choices)]
    value_type: Any = field.annotation
    if value_type in (PathLike, PathLike | None):
        return Path
    if value_type == list[PathLike]:
        return list[Path]
    if get_origin(value_type) in (Union, UnionType):
        (value_type,) = (member for member in get_args(value_type) if member is not NoneType)
    return value_type


def _append_range(text: str, field: FieldInfo) -> str:
    """Append the field's bounds to the help `text`, except bounds that only prevent overflow."""
    bounds = [
        f"{label} {value:,}"
        for name, label in _CONSTRAINT_LABELS.items()
        for constraint in field.metadata
        if (value := getattr(constraint, name, None)) is not None and value < 2**32
    ]
    return f"{text} {', '.join(bounds).capitalize()}." if bounds else text


def _create_keyword_parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    parameter_kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, parameter_kind, annotation=annotation, default=default)
