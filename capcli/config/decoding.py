"""Decoding options: beam search, sampling and length constraints."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from capcli.config.options import FrozenModel, Help, Options
from capcli.config.task import CAPTIONS
from capcli.errors import format_flag
from capcli.limits import MAX_BEAM, MAX_CAPTION_TOKENS, MAX_QUESTION_CHARACTERS

_BEAM_SEARCH_OPTIONS = {"beam", "groups", "diversity", "length_penalty"}
_STOCHASTIC_SAMPLING_OPTIONS = {"top_k", "top_p", "seed"}


class SearchOptions(Options):
    panel = "Search"

    beam: Annotated[
        int, Help("Beam width of beam search. 1 is greedy decoding."), Field(ge=1, le=MAX_BEAM)
    ] = 3
    length_penalty: Annotated[
        float,
        Help(
            "Length normalization exponent: beam search ranks by log-probability / length ** "
            "exponent. Higher values favor longer texts.",
            "the model's, or 0.7; 0 for answers",
        ),
        Field(ge=0, le=5),
    ] = CAPTIONS.length_penalty
    groups: Annotated[
        int, Help("Number of groups for diverse beam search. It must divide --beam."), Field(ge=1)
    ] = 1
    diversity: Annotated[
        float,
        Help("Diverse beam search penalty for each earlier group that chose the same token."),
        Field(ge=0),
    ] = 1.0
    min_length: Annotated[
        int, Help("Minimum output length in tokens."), Field(ge=1, le=MAX_CAPTION_TOKENS)
    ] = 1
    max_length: Annotated[
        int | None,
        Help("Maximum output length in tokens.", "the longest training text"),
        Field(ge=1, le=MAX_CAPTION_TOKENS),
    ] = None
    no_repeat_ngram: Annotated[
        int | None,
        Help("Block repeated n-grams of this size. 0 disables blocking.", "the model's"),
        Field(ge=0),
    ] = None
    one_location: Annotated[
        bool,
        Help(
            "Decode a hard attention model with exactly one location per token, instead of the "
            "expectation over locations."
        ),
    ] = False


class SamplingOptions(Options):
    panel = "Sampling"

    sample: Annotated[bool, Help("Use random sampling instead of beam search.")] = False
    temperature: Annotated[
        float,
        Help("Sampling temperature, which divides the logits. Lower values favor likelier tokens."),
        Field(ge=0),
    ] = 1.0
    top_k: Annotated[
        int | None, Help("Top-k sampling: sample from the k most probable tokens."), Field(ge=1)
    ] = None
    top_p: Annotated[
        float | None,
        Help(
            "Nucleus sampling threshold: sample from the most probable tokens up to this "
            "cumulative probability."
        ),
        Field(gt=0, le=1),
    ] = None
    seed: Annotated[
        int | None, Help("Random seed, for reproducible sampling."), Field(ge=0, lt=2**63)
    ] = None


class CaptionCountOptions(Options):
    panel = "Search"

    count: Annotated[
        int,
        Help("Number of captions to return per image (n-best list), with their log-probabilities."),
        Field(ge=1, le=MAX_BEAM),
    ] = 1


class PromptOptions(Options):
    panel = "Search"

    prompt: Annotated[
        str | None,
        Help(
            "Text prompt for a pretrained model. It follows the question, if there is one.",
            "the model's prompt",
        ),
        Field(max_length=MAX_QUESTION_CHARACTERS),
    ] = None


class SearchDefaults(FrozenModel):
    """Decoding parameters that are tuned after training on long texts, and saved in the model."""

    length_penalty: float
    no_repeat_ngram: int | None = None


class DecodingConfig(PromptOptions, CaptionCountOptions, SamplingOptions, SearchOptions):
    """The complete decoding options of one search, validated for consistency."""

    @classmethod
    def from_options(cls, options: Options) -> DecodingConfig:
        """Build the config from the decoding options that are explicit in `options`.

        An omitted `beam` defaults to the smallest multiple of `groups` that is at least 3 and at
        least `count`.
        """
        explicit_options = options.get_explicit_options(DecodingConfig)
        if "beam" not in explicit_options and not explicit_options.get("sample"):
            groups = explicit_options.get("groups", 1)
            explicit_options["beam"] = (
                math.ceil(max(3, explicit_options.get("count", 1)) / groups) * groups
            )
        return cls.from_keywords(**explicit_options)

    def reject_search_options(self, reason: str) -> None:
        """Raise `UsageError` for search and sampling options, where choices are only scored."""
        self.reject_options(
            [*SearchOptions.model_fields.keys() - {"one_location"}, *SamplingOptions.model_fields],
            reason,
        )

    def apply_defaults(self, defaults: SearchDefaults) -> DecodingConfig:
        """Return a copy with a model's `defaults` for the options that are not explicit.

        Sampling ignores them, because they were tuned for beam search.
        """
        if self.sample:
            return self
        return self.model_copy(update=defaults.model_dump(exclude=self.model_fields_set))

    def format_signature(self) -> str:
        """Format the main and non-default options as `name:value` pairs for a score's signature."""
        required_names = {"temperature"} if self.sample else {"beam", "length_penalty"}
        values = self.model_dump(include=required_names) | self.model_dump(exclude_defaults=True)
        return "|".join(f"{format_flag(name)[2:]}:{value!r}" for name, value in values.items())

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for names, is_inapplicable, reason in (
            (_BEAM_SEARCH_OPTIONS, self.sample, "cannot be combined with --sample"),
            (_STOCHASTIC_SAMPLING_OPTIONS | {"temperature"}, not self.sample, "requires --sample"),
            (
                _STOCHASTIC_SAMPLING_OPTIONS,
                self.temperature == 0,
                "has no effect at --temperature 0",
            ),
            ({"diversity"}, self.groups == 1, "requires --groups"),
            ({"length_penalty"}, self.beam == 1, "has no effect at --beam 1"),
        ):
            if is_inapplicable and (conflicts := names & self.model_fields_set):
                raise ValueError(f"{format_flag(min(conflicts))} {reason}")
        if not self.sample and self.count > self.beam:
            raise ValueError(f"--count ({self.count}) must be at most --beam ({self.beam})")
        if self.beam % self.groups:
            raise ValueError(f"--beam ({self.beam}) must be a multiple of --groups ({self.groups})")
        if self.max_length and self.min_length > self.max_length:
            raise ValueError(
                f"--min-length ({self.min_length}) must be at most --max-length ({self.max_length})"
            )
        return self
