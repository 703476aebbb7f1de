"""Base classes for declaring options. Their fields define both flags and Python keywords."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from capcli.errors import UsageError, format_flag

PathLike = str | os.PathLike[str]


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys."""

    # Validators are built on first use, which keeps `--help` fast.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
    )


@dataclass(frozen=True)
class Help:
    """Field metadata that exposes the field as a flag. The valid range comes from its `Field`."""

    text: str
    default: str | None = None  # displayed default, if the field's default value would mislead
    flags: tuple[str, ...] = ()  # flag names, if they differ from the field name
    choices: Collection[str] = ()  # the names in a registry
    cli_type: Any = None  # command-line type, if the Python keyword accepts more types


class Options(FrozenModel):
    """A group of options. A command's options are a class that inherits its groups."""

    panel: ClassVar[str | None] = None  # the group's heading in `--help`; not inherited

    @classmethod
    def from_keywords(cls, **values: Any) -> Self:
        """Validate keyword arguments and build the options.

        Args:
            **values: Option values by name. None means that the option is omitted.

        Raises:
            UsageError: If values are invalid. One error names all that fail field validation.
        """
        explicit_values = {name: value for name, value in values.items() if value is not None}
        try:
            options = cls(**explicit_values)
        except ValidationError as error:
            messages = {
                detail["loc"][:1]: cls._format_validation_error(detail) for detail in error.errors()
            }
            raise UsageError(f"{'; '.join(messages.values())}.") from error
        for name, value in explicit_values.items():
            if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
                raise UsageError(f"{cls.get_flag(name)} takes a value, not {str(value).lower()}.")
            option_help = cls.get_help(name)
            if option_help and option_help.choices and value not in option_help.choices:
                raise UsageError(
                    f"Unknown {cls.get_flag(name)} {value!r}. "
                    f"Choose from {', '.join(option_help.choices)}."
                )
        return options

    @classmethod
    def get_help(cls, name: str) -> Help | None:
        metadata = cls.model_fields[name].metadata if name in cls.model_fields else []
        return next((entry for entry in metadata if isinstance(entry, Help)), None)

    @classmethod
    def get_flag(cls, name: str) -> str:
        option_help = cls.get_help(name)
        return option_help.flags[0] if option_help and option_help.flags else format_flag(name)

    def get_explicit_options(self, *groups: type[Options]) -> dict[str, Any]:
        """Return the options of `groups` that the user set explicitly, by name."""
        names = (name for group in groups for name in group.model_fields)
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}

    def reject_options(self, names: Iterable[str], reason: str) -> None:
        """Raise `UsageError` with `reason` if an option in `names` has a non-default value."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise UsageError(f"{self.get_flag(name)} {reason}.")

    @classmethod
    def _format_validation_error(cls, detail: Any) -> str:
        if not detail["loc"]:
            return str(detail["msg"]).removeprefix("Value error, ")
        name = cls.get_flag(str(detail["loc"][0]))
        if detail["type"] == "missing":
            return f"{name} is required"
        return f"{name} {detail['input']!r}: {detail['msg'].lower()}"


def to_list(value: Any) -> list[Any]:
    """Convert None, a single value (a string, path or mapping) or an iterable to a list."""
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike | Mapping) else list(value)
