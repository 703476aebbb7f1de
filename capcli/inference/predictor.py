"""Run models on images. `caption`, `ask`, `evaluate` and validation all use `Predictor`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

from capcli.config.decoding import DecodingConfig
from capcli.config.recipe import InputType, Recipe
from capcli.config.task import Task
from capcli.dataset.records import Record
from capcli.errors import CapcliError, ImageError, UsageError
from capcli.features.provider import Case, Environment, FeatureProvider, ImageLike, InMemoryImage
from capcli.inference.batching import (
    choose_encoding_batch_size,
    choose_scoring_batch_size,
    choose_search_batch_size,
)
from capcli.inference.predictions import Caption, CaseInput, Prediction, Query, is_image_collection
from capcli.inference.search import search
from capcli.limits import MAX_VIEWS
from capcli.media.attention import Attention
from capcli.media.bags import Features
from capcli.media.in_memory import RawImage, convert_raw_image
from capcli.media.views import list_view_paths
from capcli.models.cases import (
    build_layouts,
    collate_cases,
    count_locations,
    split_by_memory_budget,
)
from capcli.models.decoders.ensemble import Ensemble
from capcli.models.inputs import Inputs, PaddedCaptions, pad_prompts
from capcli.models.loading import load_model
from capcli.models.model_file import Model
from capcli.runtime.device import Runtime
from capcli.workspace.layout import ModelSource


class FeatureSource(Protocol):
    """A `FeatureProvider`, or the encoder that is being fine-tuned."""

    def load_features(self, cases: Sequence[Case]) -> list[list[Features] | ImageError]: ...


class _LoadedQuery(NamedTuple):
    """A query with its views' features for each model, or the error from loading them."""

    query: Query
    features: list[list[Features]]
    error: ImageError | None = None


class Predictor:
    """One model or an ensemble, with its feature sources. It is immutable, so it can be shared."""

    def __init__(
        self, models: Sequence[Model], runtime: Runtime, sources: Mapping[Recipe, FeatureSource]
    ) -> None:
        self.models, self.runtime, self.sources = models, runtime, sources
        self.vocabulary, self.task = models[0].vocabulary, models[0].task
        if any(
            model.vocabulary.describe_ids() != self.vocabulary.describe_ids()
            for model in models[1:]
        ):
            sizes = [f"{m.vocabulary.size:,} tokens of {m.vocabulary_source}" for m in models]
            raise CapcliError(
                f"An ensemble needs one vocabulary, but its models differ ({'; '.join(sizes)}). "
                "Train its models on the same dataset, or from the same pretrained model."
            )
        self._decoder = Ensemble([model.decoder for model in models]).to(runtime.device).eval()
        self._attention_model_index = next(
            (i for i, model in enumerate(models) if model.decoder.has_attention), None
        )
        self.search_defaults = models[0].search_defaults
        self._max_length = max(model.header.longest_caption for model in models)

    @classmethod
    def load(
        cls, sources: Sequence[ModelSource], environment: Environment, task: Task | None = None
    ) -> Predictor:
        return cls.from_models(
            [load_model(source, environment) for source in sources], environment, task
        )

    @classmethod
    def from_models(
        cls, models: Sequence[Model], environment: Environment, task: Task | None = None
    ) -> Predictor:
        """Build a predictor for `task`, which defaults to the first model's task."""
        models = [
            model.adapt_to_task(task or models[0].task, environment.reporter) for model in models
        ]
        models_by_recipe = {model.header.recipe: model for model in models}
        providers = {
            recipe: FeatureProvider(
                environment,
                recipe,
                model.tuned_weights,
                model.network,
                _is_expensive_to_encode(model),
            )
            for recipe, model in models_by_recipe.items()
        }
        return cls(models, environment.runtime, providers)

    @property
    def providers(self) -> list[FeatureProvider]:
        return [source for source in self.sources.values() if isinstance(source, FeatureProvider)]

    @property
    def has_attention(self) -> bool:
        return self._attention_model_index is not None

    @property
    def is_pretrained(self) -> bool:
        return self.models[0].base is not None

    @property
    def input_type(self) -> InputType:
        return self.models[0].header.recipe.input_type

    def prepare_features(self, records: Sequence[Record]) -> None:
        """Extract and store the missing features of `records`. Required before querying them."""
        for provider in self.providers:
            provider.prepare(records)

    def check_options(self, decoding: DecodingConfig, attention: bool = False) -> None:
        """Raise `UsageError` if the models do not support `decoding` or `attention`."""
        if decoding.one_location and not any(m.decoder.has_hard_attention for m in self.models):
            raise UsageError("--one-location needs a model trained with --decoder hard.")
        if decoding.prompt is not None and not self.is_pretrained:
            raise UsageError("--prompt needs a pretrained model, such as --model hf:OWNER/NAME.")
        if attention and not self.has_attention:
            raise UsageError(
                "This model has no attention to plot. Train one with another --decoder."
            )

    def predict(
        self, queries: Iterable[Query], decoding: DecodingConfig, attention: bool = False
    ) -> Iterator[Prediction]:
        """Caption or answer `queries` lazily, one batch at a time.

        Args:
            queries: The inputs. For a query with choices, the choices are ranked instead.
            decoding: The decoding parameters. Unset ones take the first model's defaults.
            attention: Whether to compute attention maps for each best caption.

        Yields:
            One prediction per query, in order. That of an unreadable image has an `error`.

        Raises:
            UsageError: If the models do not support `decoding` or `attention`.
        """
        self.check_options(decoding, attention)
        decoding, decoder = (
            decoding.apply_defaults(self.search_defaults),
            self._select_decoder(decoding),
        )
        generator = torch.Generator(self.runtime.device)
        generator.manual_seed(generator.seed() if decoding.seed is None else decoding.seed)
        for batch in self._iterate_batches(queries, self._choose_search_batch_size(decoding)):
            results: list[list[Caption]] = []
            if readable := [item for item in batch if not item.error]:
                inputs, batch_queries = (
                    self._build_inputs(readable, decoding),
                    [item.query for item in readable],
                )
                results = self._decode(decoder, inputs, batch_queries, decoding, generator)
            if attention and results:
                maps = self._compute_batch_attention(
                    decoder, inputs, readable, [ranked[0].tokens for ranked in results]
                )
                for captions, weights in zip(results, maps, strict=True):
                    captions[0] = replace(captions[0], attention=weights)
            result_iterator = zip(results, self._detect_outliers(readable), strict=True)
            for query, _, error in batch:
                captions, unfamiliar = ([], None) if error else next(result_iterator)
                yield Prediction(query.image, captions, error, unfamiliar)

    def compute_attention(
        self, records: Sequence[Record], captions: Sequence[Caption], decoding: DecodingConfig
    ) -> list[Attention]:
        """Compute the attention maps of `captions`, one per record, by teacher forcing."""
        decoder, tokens = self._select_decoder(decoding), (caption.tokens for caption in captions)
        maps = []
        for batch in self._iterate_batches(
            map(Query.from_record, records), self._choose_search_batch_size(decoding)
        ):
            inputs = self._build_inputs(batch, decoding)
            maps += self._compute_batch_attention(
                decoder, inputs, batch, [*islice(tokens, len(batch))]
            )
        return maps

    def compute_perplexity(self, records: Sequence[Record], decoding: DecodingConfig) -> float:
        """Compute the perplexity of the records' captions, including their end tokens."""
        decoder, total_log_prob, token_count = self._select_decoder(decoding), 0.0, 0
        encode = self.vocabulary.encode_without_spelling
        captions = [list(map(encode, record.captions)) for record in records]
        caption_iterator = iter(captions)
        for batch in self._iterate_batches(
            map(Query.from_record, records), choose_scoring_batch_size(self.models, captions)
        ):
            encoded = list(islice(caption_iterator, len(batch)))
            total_log_prob += self._compute_log_probs(
                decoder, self._build_inputs(batch, decoding), encoded
            ).sum()
            token_count += sum(
                len(tokens) + 1 for image_captions in encoded for tokens in image_captions
            )
        return math.exp(-total_log_prob / token_count)

    def _detect_outliers(self, batch: Sequence[_LoadedQuery]) -> Sequence[bool | None]:
        """Flag out-of-distribution cases with the first model that has a detector."""
        for index, model in enumerate(self.models):
            if model.ood_detector and batch:
                return model.ood_detector.detect_outliers([item.features[index] for item in batch])
        return [None] * len(batch)

    def _select_decoder(self, decoding: DecodingConfig) -> Ensemble:
        if decoding.one_location:
            return Ensemble([member.make_argmax_view() for member in self._decoder.members])
        return self._decoder

    def _choose_search_batch_size(self, decoding: DecodingConfig) -> int:
        on_cpu = self.runtime.device.type == "cpu"
        return choose_search_batch_size(self.models, decoding, self._max_length, on_cpu)

    def _iterate_batches(
        self, queries: Iterable[Query], batch_size: int
    ) -> Iterator[list[_LoadedQuery]]:
        """Load `queries` in batches. Each view of a case counts toward `batch_size`."""
        file_batch_size = min(batch_size, choose_encoding_batch_size(self.models))
        pending: list[tuple[Query, Case]] = []
        view_count = 0
        for query in queries:
            try:
                case = _expand_views(query.image)
            except ImageError as error:
                yield from self._load_batches(pending) if pending else ()
                yield [_LoadedQuery(query, [], error)]
                pending, view_count = [], 0
                continue
            pending.append((query, case))
            view_count += len(case.views if isinstance(case, Record) else case)
            if view_count >= (batch_size if isinstance(case, Record) else file_batch_size):
                yield from self._load_batches(pending)
                pending, view_count = [], 0
        if pending:
            yield from self._load_batches(pending)

    def _load_batches(self, pending: Sequence[tuple[Query, Case]]) -> list[list[_LoadedQuery]]:
        """Load the features of `pending`, and split the batch if it exceeds the memory budget."""
        cases, recipes = [case for _, case in pending], [m.header.recipe for m in self.models]
        by_recipe = {recipe: source.load_features(cases) for recipe, source in self.sources.items()}
        by_model, loaded = [by_recipe[recipe] for recipe in recipes], []
        for (query, _), *features in zip(pending, *by_model, strict=True):
            error = next((result for result in features if isinstance(result, ImageError)), None)
            loaded.append(_LoadedQuery(query, [] if error else features, error))
        location_counts = [
            0 if item.error else count_locations(item.features[0], recipes[0]) for item in loaded
        ]
        if max(location_counts) <= recipes[0].grid ** 2:
            return [loaded]
        return [loaded[batch_slice] for batch_slice in split_by_memory_budget(location_counts)]

    def _build_inputs(
        self, batch: Sequence[_LoadedQuery], decoding: DecodingConfig
    ) -> list[Inputs]:
        """Return one `Inputs` per model, on the runtime's device."""
        inputs = []
        for index, model in enumerate(self.models):
            config, prompt = model.header.config, None
            messages = [config.build_prompt(item.query.question, decoding.prompt) for item in batch]
            if any(messages):
                prompt = pad_prompts([self.vocabulary.encode_prompt(text) for text in messages])
            cases = [item.features[index] for item in batch]
            collated = collate_cases(cases, model.header.recipe, prompt)
            inputs.append(collated.map(lambda tensor: tensor.to(self.runtime.device)))
        return inputs

    def _decode(
        self,
        decoder: Ensemble,
        inputs: list[Inputs],
        queries: Sequence[Query],
        decoding: DecodingConfig,
        generator: torch.Generator,
    ) -> list[list[Caption]]:
        captions: list[list[Caption]] = [[] for _ in queries]
        if not all(query.choices for query in queries):
            with self.runtime.enter_forward_context():
                results = search(decoder, inputs, decoding, self._max_length, generator)
            max_length = decoding.max_length or self._max_length
            captions = [
                [self._build_caption(*hypothesis, max_length) for hypothesis in hypotheses]
                for hypotheses in results
            ]
        if any(query.choices for query in queries):
            choice_tokens = [list(map(self.vocabulary.encode, query.choices)) for query in queries]
            log_probs = self._compute_log_probs(decoder, inputs, choice_tokens).tolist()
            for index, query in enumerate(queries):
                scored = zip(query.choices, log_probs[index], choice_tokens[index], strict=False)
                choices = [Caption(text, score, None, tokens) for text, score, tokens in scored]
                captions[index] = (
                    sorted(choices, key=lambda choice: -choice.log_prob) or captions[index]
                )
        return captions

    def _build_caption(self, tokens: Sequence[int], log_prob: float, max_length: int) -> Caption:
        # A subword model can stop in the middle of a character's bytes.
        text = " ".join(self.vocabulary.decode(tokens).replace("\ufffd", "").split())
        return Caption(text, log_prob, None, tokens, len(tokens) >= max_length)

    @torch.inference_mode()
    def _compute_batch_attention(
        self,
        decoder: Ensemble,
        inputs: list[Inputs],
        batch: Sequence[_LoadedQuery],
        captions: Sequence[Sequence[int]],
    ) -> list[Attention]:
        """Recompute attention by teacher forcing, since search does not retain it."""
        padded = PaddedCaptions.from_tokens([[tokens] for tokens in captions], self.runtime.device)
        with self.runtime.enter_forward_context():
            attention = decoder.run_teacher_forcing(inputs, padded.tokens).attention
        assert attention is not None and self._attention_model_index is not None
        model, maps = self.models[self._attention_model_index], []
        weights = attention[:, 0].float().cpu().numpy()
        for token_weights, tokens, case in zip(weights, captions, batch, strict=True):
            words = self.vocabulary.decode_word_spans(tokens)
            views, recipe = case.features[self._attention_model_index], model.header.recipe
            word_weights = np.array([token_weights[span].mean(0) for _, span in words])
            maps.append(
                Attention(
                    [word for word, _ in words],
                    word_weights[:, : count_locations(views, recipe)],
                    build_layouts(views, recipe),
                    model.decoder.has_hard_attention,
                )
            )
        return maps

    @torch.inference_mode()
    def _compute_log_probs(
        self, decoder: Ensemble, inputs: list[Inputs], captions: Sequence[Sequence[Sequence[int]]]
    ) -> np.ndarray:
        """Return the captions' log-probabilities (B, K), with 0 where an image has fewer than K."""
        padded = PaddedCaptions.from_tokens(captions, self.runtime.device)
        mask = padded.mask
        with self.runtime.enter_forward_context():
            outputs = decoder.run_teacher_forcing(inputs, padded.tokens).outputs
            token_log_probs = decoder.map_logits(
                _gather_log_probs, outputs[mask], padded.targets[mask]
            )
        return (
            token_log_probs.new_zeros(mask.shape)
            .masked_scatter(mask, token_log_probs)
            .sum(-1)
            .cpu()
            .numpy()
        )


def _expand_views(case_input: CaseInput | Record) -> Case:
    """Return the views of one case. Raise `ImageError` for an error specific to this case."""
    if isinstance(case_input, Record):
        return case_input
    images = list(case_input) if is_image_collection(case_input) else [case_input]
    views: list[ImageLike] = []
    for image in images:
        if isinstance(image, str | PathLike):
            views += list_view_paths([Path(image)])
        elif isinstance(image, InMemoryImage):
            views.append(image)
        elif isinstance(image, RawImage):
            views += convert_raw_image(image)
        else:
            raise UsageError(
                "An image must be a path, bytes, a binary file object, a Pillow image or a NumPy "
                f"array, not {type(image).__name__}."
            )
    if len(views) > MAX_VIEWS:
        name = images[0] if isinstance(images[0], str | PathLike) else "A case in memory"
        raise ImageError(name, f"more than {MAX_VIEWS:,} views in one case, the limit")
    if not views:
        raise UsageError("A case needs at least one file.")
    return views


def _is_expensive_to_encode(model: Model) -> bool:
    """Return whether features are worth caching for files that belong to no dataset."""
    return bool(model.base) or model.header.recipe.input_type == "slides"


def _gather_log_probs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(-1, targets[:, None])
