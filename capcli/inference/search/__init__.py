"""Decoding algorithms. They depend only on the `Decoder` interface."""

import torch

from capcli.config.decoding import DecodingConfig
from capcli.inference.search.beam import run_beam_search
from capcli.inference.search.constraints import DecodingConstraints
from capcli.inference.search.frontier import Hypothesis
from capcli.inference.search.sampling import sample_sequences
from capcli.models.decoders.interface import Decoder


@torch.no_grad()  # in inference mode, autocast would cast the weights again at every step
def search[InputT](
    decoder: Decoder[InputT],
    inputs: InputT,
    options: DecodingConfig,
    default_max_length: int,
    generator: torch.Generator | None = None,
) -> list[list[Hypothesis]]:
    """Generate token sequences by sampling, greedy search or beam search.

    Args:
        decoder: The model to decode from.
        inputs: A batch of images, in the form that `decoder` takes.
        options: The algorithm and its parameters.
        default_max_length: The length limit in tokens if `options.max_length` is unset.
        generator: The random number generator for sampling.

    Returns:
        The hypotheses of each image: best first, or in sampling order for samples.
    """
    max_length = options.max_length or max(default_max_length, options.min_length)
    constraints = DecodingConstraints(options.min_length, max_length, options.no_repeat_ngram)
    if options.sample:
        sampling_parameters = options.temperature, options.top_k, options.top_p
        return sample_sequences(
            decoder, inputs, constraints, options.count, *sampling_parameters, generator
        )
    if options.beam == 1:
        return sample_sequences(decoder, inputs, constraints, count=1, temperature=0)
    results = run_beam_search(
        decoder,
        inputs,
        constraints,
        options.beam,
        options.length_penalty,
        options.groups,
        options.diversity,
    )
    return [hypotheses[: options.count] for hypotheses in results]
