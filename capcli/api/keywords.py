"""Decorators that expose the fields of an options class as a function's typed parameters."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, cast

from capcli.config.options import Options


def expand_options[**Keywords, OptionsType: Options, Result](
    options_class: Callable[Keywords, OptionsType],
) -> Callable[[Callable[[OptionsType], Result]], Callable[Keywords, Result]]:
    """Replace a function's `options` parameter with the fields of `options_class`.

    Callers pass the fields, and the function receives one validated instance.
    """
    return functools.partial(_wrap_with_option_fields, cast(type[Options], options_class))


def expand_method_options[**Keywords, OptionsType: Options, Owner, Subject, Result](
    options_class: Callable[Keywords, OptionsType],
) -> Callable[
    [Callable[[Owner, Subject, OptionsType], Result]],
    Callable[Concatenate[Owner, Subject, Keywords], Result],
]:
    """Apply `expand_options` to a method with the signature `(self, subject, options)`."""
    return functools.partial(_wrap_with_option_fields, cast(type[Options], options_class))


def _wrap_with_option_fields(options_class: type[Options], function: Callable[..., Any]) -> Any:
    *leading_parameters, _ = inspect.signature(function).parameters.values()
    field_parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD
            if field.kw_only is False
            else inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else field.default,
            annotation=field.annotation,
        )
        for name, field in options_class.model_fields.items()
    ]
    parameters = leading_parameters + sorted(field_parameters, key=lambda parameter: parameter.kind)
    # Binding accepts unknown keywords, so that validation rejects them like unknown flags.
    lenient_signature = inspect.Signature(
        [*parameters, inspect.Parameter("_", inspect.Parameter.VAR_KEYWORD)]
    )

    @functools.wraps(function)
    def call_with_options(*arguments: Any, **keywords: Any) -> Any:
        values = lenient_signature.bind(*arguments, **keywords).arguments
        leading_arguments, unknown_keywords = (
            [values.pop(parameter.name) for parameter in leading_parameters],
            values.pop("_", {}),
        )
        return function(
            *leading_arguments, options_class.from_keywords(**values, **unknown_keywords)
        )

    call_with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call_with_options
