"""Contract tests for all decoders, and tests of decoder-specific behavior."""

import itertools

import pytest
import torch
from reference_implementations import disable_optimization
from toy_models import (
    VARIANTS,
    build_toy_decoder,
    make_decoding_config,
    make_inputs,
    rescore_captions,
    wrap_inputs,
)

from capcli.config.decoding import DecodingConfig
from capcli.config.model import ModelConfig
from capcli.config.training import Schedule
from capcli.inference.search import search
from capcli.inference.search.beam import run_beam_search
from capcli.inference.search.constraints import DecodingConstraints
from capcli.models.decoders.interface import repeat_state
from capcli.models.inputs import Inputs, PaddedCaptions
from capcli.models.layers.dropout import apply_dropout
from capcli.models.layers.recurrent import StackedRNN
from capcli.text.vocabulary import END, PAD, RESERVED_COUNT
from capcli.training.loader import Batch
from capcli.training.objectives.cross_entropy import CrossEntropy

for_each_variant = pytest.mark.parametrize("variant", VARIANTS)
CPU = torch.device("cpu")


@for_each_variant
def test_incremental_decoding_matches_teacher_forcing(variant):
    decoder = build_toy_decoder(variant)
    inputs, tokens = make_inputs(decoder, 2), torch.randint(RESERVED_COUNT, 7, (2, 3, 6))
    full_output = decoder.run_teacher_forcing(inputs, tokens)
    context, state = decoder.init_state(inputs)
    state, steps = repeat_state(state, 3), []
    for part in tokens.split([1, 1, 3, 1], -1):
        steps.append(decoder(part, context, state))
        state = steps[-1].state
    torch.testing.assert_close(torch.cat([step.outputs for step in steps], 2), full_output.outputs)
    if full_output.attention is not None:
        torch.testing.assert_close(
            torch.cat([step.attention for step in steps], 2), full_output.attention
        )
        torch.testing.assert_close(full_output.attention.sum(-1), torch.ones(2, 3, 6))


@for_each_variant
def test_packing_preserves_outputs(variant):
    decoder = build_toy_decoder(variant)
    captions = PaddedCaptions.from_tokens([[[4, 5, 6, 4], [5]], [[6, 4]]], CPU)
    filled = captions.tokens.masked_fill(~captions.mask, RESERVED_COUNT)
    packed, full_output = (
        decoder.run_teacher_forcing(make_inputs(decoder, 2), t) for t in (captions.tokens, filled)
    )
    torch.testing.assert_close(packed.outputs[captions.mask], full_output.outputs[captions.mask])


def make_padded_and_unpadded_inputs():
    """Return two images of 4 and 2 locations, as one padded batch and as unpadded inputs."""
    generator = torch.Generator().manual_seed(2)
    grids, pooled = (
        torch.randn(2, 6, 8, generator=generator),
        torch.randn(2, 8, generator=generator),
    )
    mask = torch.tensor([[1, 1, 0, 1, 1, 0], [0, 1, 1, 0, 0, 0]], dtype=torch.bool)
    prompt = torch.tensor([[4, 5, END], [6, END, PAD]])
    unbatched = [Inputs(grids[[i]][:, mask[i]], None, pooled[[i]], prompt[[i]]) for i in (0, 1)]
    return Inputs(grids.masked_fill(~mask[..., None], torch.nan), mask, pooled, prompt), unbatched


@for_each_variant
@pytest.mark.parametrize("questions", [False, True])
def test_location_padding_preserves_outputs_and_attention(variant, questions):
    decoder, (padded, unbatched) = (
        build_toy_decoder(variant, pooled=True, questions=questions),
        make_padded_and_unpadded_inputs(),
    )
    tokens = torch.randint(RESERVED_COUNT, 7, (2, 3, 5))
    batched = decoder.run_teacher_forcing(wrap_inputs(decoder, padded), tokens)
    results = search(decoder, wrap_inputs(decoder, padded), DecodingConfig(), 6)
    for i, image_inputs in enumerate(unbatched):
        step = decoder.run_teacher_forcing(wrap_inputs(decoder, image_inputs), tokens[[i]])
        torch.testing.assert_close(batched.outputs[[i]], step.outputs, atol=1e-4, rtol=1e-4)
        if step.attention is not None:
            torch.testing.assert_close(batched.attention[[i]][..., padded.mask[i]], step.attention)
        ((best,),) = search(decoder, wrap_inputs(decoder, image_inputs), DecodingConfig(), 6)
        assert results[i] == [(best.tokens, pytest.approx(best.log_prob, abs=1e-3))]


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "ensemble"])
def test_location_padding_preserves_loss_and_feature_statistics(variant):
    decoder, (padded, unbatched) = (
        build_toy_decoder(variant, pooled=True, doubly_stochastic=0.3),
        make_padded_and_unpadded_inputs(),
    )
    if variant != "lora":  # the pretrained decoder does not standardize features
        decoder.initialize_from_data(unbatched, torch.ones(7))
        expected = decoder.feature_mean, decoder.feature_scale
        decoder.initialize_from_data([padded], torch.ones(7))
        torch.testing.assert_close((decoder.feature_mean, decoder.feature_scale), expected)

    decoder.sampled_fraction = 0  # disables sampling in hard attention
    objective, captions = CrossEntropy(decoder, Schedule()).train(), [[[4, 5, 6]], [[6, 4, 4]]]
    batch_loss = objective(Batch(padded, PaddedCaptions.from_tokens(captions), 2), 0)[0]
    image_losses = [
        objective(Batch(image_inputs, PaddedCaptions.from_tokens([image_captions]), 1), 0)[0]
        for image_inputs, image_captions in zip(unbatched, captions, strict=True)
    ]
    weights = [weight for weight in decoder.parameters() if weight.requires_grad]
    torch.testing.assert_close(batch_loss, sum(image_losses) / 2)
    gradients = (torch.autograd.grad(loss, weights) for loss in (batch_loss, sum(image_losses) / 2))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@for_each_variant
def test_beam_size_one_matches_greedy_search(variant):
    decoder = build_toy_decoder(variant)
    inputs = make_inputs(decoder, 6)
    assert run_beam_search(decoder, inputs, DecodingConstraints(1, 6), 1, 0.7) == search(
        decoder, inputs, DecodingConfig(beam=1), 6
    )


@for_each_variant
@pytest.mark.parametrize(
    "options", [{"count": 4, "groups": 2}, {"sample": True, "count": 3, "top_k": 2}]
)
def test_search_log_prob_matches_rescoring(variant, options):
    decoder = build_toy_decoder(variant)
    inputs = make_inputs(decoder, 1)
    for tokens, log_prob in search(decoder, inputs, make_decoding_config(**options), 6)[0]:
        assert log_prob == pytest.approx(rescore_captions(decoder, inputs, [tokens])[0], abs=1e-4)


@for_each_variant
def test_search_is_batch_invariant(variant):
    decoder = build_toy_decoder(variant)
    batched = search(decoder, make_inputs(decoder, 4), DecodingConfig(), 6)
    for image, (best,) in enumerate(batched):
        (unbatched,) = search(
            decoder, make_inputs(decoder, 4, slice(image, image + 1)), DecodingConfig(), 6
        )[0]
        assert (unbatched.tokens, unbatched.log_prob) == (
            best.tokens,
            pytest.approx(best.log_prob, abs=1e-4),
        )


@for_each_variant
def test_wide_beam_matches_exhaustive_search(variant):
    decoder = build_toy_decoder(variant)
    inputs = make_inputs(decoder, 1)
    all_captions = [
        c for n in (1, 2, 3) for c in itertools.product(range(RESERVED_COUNT, 7), repeat=n)
    ]
    scores = dict(zip(all_captions, rescore_captions(decoder, inputs, all_captions), strict=True))
    results = search(decoder, inputs, DecodingConfig(beam=64, count=64), 3)[0]
    # Exclude the pretrained model's masked end token.
    results = [h for h in results if h.log_prob > -1000]
    assert {h.tokens for h in results} == set(all_captions)
    expected = sorted((scores[c] / (len(c) + 1) ** 0.7 for c in all_captions), reverse=True)
    assert [h.log_prob / (len(h.tokens) + 1) ** 0.7 for h in results] == pytest.approx(
        expected, abs=1e-4
    )


@for_each_variant
def test_bf16_search_log_prob_approximates_fp32(variant):
    decoder = build_toy_decoder(variant)
    inputs = make_inputs(decoder, 1)
    with torch.autocast("cpu", torch.bfloat16):
        ((tokens, log_prob),) = search(decoder, inputs, DecodingConfig(), 4)[0]
    assert log_prob == pytest.approx(rescore_captions(decoder, inputs, [tokens])[0], abs=0.3)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "ensemble"])
@pytest.mark.parametrize("bf16", [False, True])
def test_trainable_weights_have_finite_nonzero_gradients(variant, bf16):
    decoder = build_toy_decoder(variant, doubly_stochastic=0.3).train()
    batch = Batch(
        make_inputs(decoder, 2), PaddedCaptions.from_tokens([[[4, 5, 6], [5]], [[6, 4]]], CPU), 3
    )
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss, _ = CrossEntropy(decoder, Schedule(scheduled_sampling=0.5))(batch, 1.0)
    loss.backward()
    for name, weight in decoder.named_parameters():
        if name.startswith("base."):
            assert weight.grad is None, name
        else:
            assert weight.grad.isfinite().all() and weight.grad.any(), name


@pytest.mark.parametrize(("cell", "class_name"), [("lstm", "LSTM"), ("gru", "GRU"), ("rnn", "RNN")])
def test_recurrent_cells_match_torch(cell, class_name):
    rnn, reference = (
        StackedRNN(ModelConfig(cell=cell, width=8)),
        getattr(torch.nn, class_name)(8, 8, batch_first=True),
    )
    reference.weight_ih_l0.data, reference.bias_ih_l0.data = (
        rnn.inputs[0].weight,
        rnn.inputs[0].bias,
    )
    reference.weight_hh_l0.data = rnn.recurrent[0].weight
    reference.bias_hh_l0.data.zero_()
    inputs = torch.randn(2, 5, 8)
    torch.testing.assert_close(
        rnn(inputs, torch.full((2, 5), RESERVED_COUNT), (torch.zeros(2, 8),) * rnn.state_count)[0],
        reference(inputs)[0],
    )


def test_soft_attention_and_gradient_match_paper_equation():
    decoder = build_toy_decoder("soft")
    inputs = make_inputs(decoder, 1)
    grid = decoder.project_features(inputs)
    hidden = decoder.initial_state(grid.mean(1))[0]
    scores = decoder.score((decoder.key(grid) + decoder.query(hidden)).tanh())
    expected = scores.flatten().softmax(0).expand(2, -1)
    actual = decoder.run_teacher_forcing(inputs, torch.tensor([[[1], [1]]])).attention[0, :, 0]
    weights = decoder.key.weight, decoder.query.weight, decoder.score.weight
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(a[:, 1].sum(), weights) for a in (actual, expected))
    )


SOFT_VARIANTS = ["soft", "soft-gru-2"]
RECURRENT_VARIANTS = [*SOFT_VARIANTS, "seq2seq"]
VARIANTS_BY_OPTIMIZATION = {
    "compute_additive_scores": SOFT_VARIANTS,
    "apply_to_unique_tokens": RECURRENT_VARIANTS,
    "compute_smoothed_loss": [*RECURRENT_VARIANTS, "transformer"],
    "Packing": [*RECURRENT_VARIANTS, "transformer"],
    "Packing's rounding": [*RECURRENT_VARIANTS, "transformer"],
}


@pytest.mark.parametrize(
    ("optimization", "variant"),
    [(name, variant) for name, names in VARIANTS_BY_OPTIMIZATION.items() for variant in names],
)
def test_optimization_matches_reference_loss_and_gradients(optimization, variant):
    """Dropout is random, so a separate test checks its distribution."""
    decoder = build_toy_decoder(variant).train()
    captions = PaddedCaptions.from_tokens([[[4, 5, 6, 4, 5, 6], [5], [4, 4]]] * 5 + [[[6, 4]]], CPU)
    batch = Batch(make_inputs(decoder, 6), captions, 16)

    def compute_loss_and_gradients():
        loss, _ = CrossEntropy(decoder, Schedule())(batch, 0)
        return loss, torch.autograd.grad(loss, list(decoder.parameters()))

    with (
        disable_optimization(optimization),
        torch.profiler.profile(record_shapes=True) as reference_profile,
    ):
        expected = compute_loss_and_gradients()
    with torch.profiler.profile(record_shapes=True) as optimized_profile:
        actual = compute_loss_and_gradients()
    torch.testing.assert_close(actual, expected)
    assert list_operations(optimized_profile) != list_operations(reference_profile)


def list_operations(profile):
    return [(event.name, event.input_shapes) for event in profile.events()]


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_matches_rate_and_preserves_mean(rate):
    torch.manual_seed(0)
    values = apply_dropout(torch.ones(400_000), rate, training=True)
    assert (values == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert values.mean() == pytest.approx(1, abs=0.02)


def test_feature_dropout_drops_whole_channels_only_in_training():
    decoder = build_toy_decoder("soft", feature_dropout=0.5)
    decoder.projection = torch.nn.Identity()
    assert decoder.project_features(Inputs(torch.ones(50, 4, 8))).eq(1).all()
    dropped = decoder.train().project_features(Inputs(torch.ones(50, 4, 8)))
    assert dropped.eq(dropped[:, :1]).all()
    assert dropped.unique().tolist() == [0, 2]


def test_doubly_stochastic_term_excludes_padding():
    decoder = build_toy_decoder("soft", doubly_stochastic=0.5)
    captions = PaddedCaptions.from_tokens([[[4, 5, 6], [5]], [[6]]], CPU)
    inputs = make_inputs(decoder, 2)
    step = decoder.run_teacher_forcing(inputs, captions.tokens)
    step = step._replace(attention=torch.full_like(step.attention, 1 / 4))
    # Captions of 4, 2 and 2 steps over 4 locations deviate by 0, 1/2 and 1/2 per location.
    assert decoder.compute_auxiliary_loss(
        inputs, step, torch.zeros(2, 2, 4), captions.mask
    ) == pytest.approx(0.5 * 2 * 4 / 4)


@pytest.mark.parametrize("baseline", [0.0, -3.0])
def test_reinforce_gradient_is_unbiased(baseline):
    decoder = build_toy_decoder("hard", reinforce_weight=1, entropy_weight=0).train()
    decoder.sampled_fraction = 1
    batch = Batch(make_inputs(decoder, 1), PaddedCaptions.from_tokens([[[4, 5]]], CPU), 1)
    objective = CrossEntropy(decoder, Schedule(label_smoothing=0))

    def force_locations(path):
        locations = iter(path)
        decoder.sample_locations = lambda weights: torch.tensor([[next(locations)]])
        decoder.baseline.fill_(baseline)

    expected_loss = mean_estimate = total_probability = 0
    for path in itertools.product(range(4), repeat=3):
        force_locations(path)
        step = decoder.run_teacher_forcing(batch.inputs, batch.captions.tokens)
        probability = step.attention[0, 0, range(3), path].prod()
        loss = torch.nn.functional.cross_entropy(
            decoder.compute_logits(step.outputs)[0, 0], batch.captions.targets[0, 0]
        )
        expected_loss += probability * loss
        force_locations(path)
        mean_estimate += probability.detach() * objective(batch, 0)[0]
        total_probability += probability.item()
    assert total_probability == pytest.approx(1)
    weights = list(decoder.parameters())
    exact = torch.autograd.grad(expected_loss, weights)
    torch.testing.assert_close(
        torch.autograd.grad(mean_estimate, weights), exact, atol=1e-5, rtol=1e-3
    )


def test_hard_attention_samples_by_weight_and_supports_argmax_decoding():
    decoder = build_toy_decoder("hard")
    sampled = decoder.sample_locations(torch.tensor([0.1, 0, 0.6, 0.3]).expand(100, 100, 4))
    assert sampled.flatten().bincount() / 1e4 == pytest.approx([0.1, 0, 0.6, 0.3], abs=0.02)
    arguments = make_inputs(decoder, 2), torch.full((2, 1, 3), 4)
    assert (
        decoder.make_argmax_view()
        .run_teacher_forcing(*arguments)
        .attention.count_nonzero(-1)
        .eq(1)
        .all()
    )
    assert decoder.run_teacher_forcing(*arguments).attention.count_nonzero(-1).gt(1).all()


def test_ensemble_averages_probabilities():
    ensemble = build_toy_decoder("ensemble")
    inputs, tokens = make_inputs(ensemble, 2), torch.full((2, 1, 3), 4)
    member_probabilities = [
        m.compute_logits(m.run_teacher_forcing(member_inputs, tokens).outputs).softmax(-1)
        for m, member_inputs in zip(ensemble.members, inputs, strict=True)
    ]
    actual = ensemble.compute_logits(ensemble.run_teacher_forcing(inputs, tokens).outputs).exp()
    torch.testing.assert_close(actual, torch.stack(member_probabilities).mean(0))
