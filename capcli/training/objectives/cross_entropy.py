"""The default objective: maximum likelihood of the training captions."""

from functools import partial

import torch
from torch import Tensor, nn

from capcli.config.training import Schedule
from capcli.inference.search.sampling import sample_tokens
from capcli.models.decoders.base import ScratchDecoder
from capcli.models.decoders.interface import TrainableDecoder, repeat_state
from capcli.models.inputs import Inputs
from capcli.models.layers.masking import average_locations
from capcli.models.layers.packing import Packing
from capcli.text.vocabulary import END, PAD, UNKNOWN
from capcli.training.loader import Batch
from capcli.training.objectives.base import Objective

_MIN_LOCATIONS = 8


class CrossEntropy(Objective[Inputs]):
    """Teacher forcing with label smoothing, plus the decoder's auxiliary loss terms."""

    def __init__(self, decoder: TrainableDecoder, schedule: Schedule) -> None:
        super().__init__()
        self.decoder, self.schedule = decoder, schedule
        width = decoder.output_width
        self.word_head = nn.Linear(width, width) if schedule.word_loss else None

    def forward(self, batch: Batch[Inputs], progress: float) -> tuple[Tensor, Tensor]:
        inputs, (tokens, targets), mask = batch.inputs, batch.captions, batch.captions.mask
        if rate := self.schedule.location_dropout:
            inputs = drop_locations(inputs, rate)
        if rate := self.schedule.word_dropout:
            is_dropped = torch.rand(tokens.shape, device=tokens.device) < rate
            tokens = tokens.masked_fill(is_dropped & (tokens > UNKNOWN), UNKNOWN)
        if rate := self.schedule.scheduled_sampling * progress:
            tokens = self.apply_scheduled_sampling(inputs, tokens, rate)
        step, packing = self.decoder.run_teacher_forcing(inputs, tokens), Packing(mask)
        losses, log_probs = self.decoder.map_logits(
            partial(compute_smoothed_loss, smoothing=self.schedule.label_smoothing),
            packing.pack(step.outputs.flatten(0, 2)),
            packing.pack(targets.flatten()),
        ).unbind(1)
        log_probs = log_probs.detach()
        loss = losses.sum() + self.decoder.compute_auxiliary_loss(
            inputs, step, packing.unpack(log_probs).view_as(mask), mask
        )
        if self.schedule.word_loss:
            loss = loss + self.schedule.word_loss * self.compute_bag_of_words_loss(inputs, targets)
        return loss / mask.sum(), -log_probs.sum() / mask.sum()

    def compute_bag_of_words_loss(self, inputs: Inputs, targets: Tensor) -> Tensor:
        """Return the summed loss of predicting `targets` (B, K, T) from the image alone.

        In a report, the preceding words predict most tokens, so without this loss the model would
        ignore the image.
        """
        assert isinstance(self.decoder, ScratchDecoder) and self.word_head
        pooled_features = average_locations(self.decoder.project_features(inputs), inputs.mask)
        log_probs = (
            self.decoder.compute_logits(self.word_head(pooled_features)).float().log_softmax(-1)
        )  # (B, V)
        words = targets.flatten(1)
        return -(log_probs.gather(1, words) * (words > UNKNOWN)).sum()

    @torch.no_grad()
    def apply_scheduled_sampling(self, inputs: Inputs, tokens: Tensor, rate: float) -> Tensor:
        """Replace `tokens` (B, K, T) with the model's samples at `rate` (Bengio et al. 2015)."""
        context, state = self.decoder.init_state(inputs)
        state = repeat_state(state, tokens.shape[1])
        mixed_tokens = tokens.clone()
        is_replaced = torch.rand(tokens.shape, device=tokens.device) < rate
        for position in range(1, tokens.shape[2]):
            step = self.decoder(mixed_tokens[..., position - 1 : position], context, state)
            state, sampled_tokens = (
                step.state,
                sample_tokens(self.decoder.compute_logits(step.outputs[:, :, 0]))[..., 0],
            )
            # A sampled end token would mark the rest of the caption as padding.
            use_sample = (
                is_replaced[..., position] & (sampled_tokens > END) & (tokens[..., position] > END)
            )
            mixed_tokens[..., position] = torch.where(
                use_sample, sampled_tokens, tokens[..., position]
            )
        # Autocast would otherwise reuse weights that it cast without a gradient.
        torch.clear_autocast_cache()
        return mixed_tokens


def drop_locations(inputs: Inputs, rate: float) -> Inputs:
    """Remove a random fraction `rate` of the L locations, starting with padding.

    Removing locations instead of masking them saves computation.
    """
    batch_size, location_count, _ = inputs.features.shape
    sort_keys = torch.rand(batch_size, location_count, device=inputs.features.device)
    if inputs.mask is not None:
        sort_keys = sort_keys + ~inputs.mask
    kept_indices = sort_keys.argsort(1)[
        :, : max(_MIN_LOCATIONS, round((1 - rate) * location_count))
    ]
    batch_indices = torch.arange(batch_size, device=kept_indices.device)[:, None]
    mask, views = (
        None if tensor is None else tensor[batch_indices, kept_indices]
        for tensor in (inputs.mask, inputs.views)
    )
    return inputs._replace(
        features=inputs.features[batch_indices, kept_indices], mask=mask, views=views
    )


def compute_smoothed_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Return (rows, 2): the label-smoothed cross-entropy and the target's log-probability.

    `logits` is (rows, V) and `targets` is (rows). Both outputs are 0 for padding.
    """
    loss, target_log_probs = _SmoothedLoss.apply(logits, targets[:, None], smoothing)
    return torch.cat([loss, target_log_probs], 1) * (targets != PAD)[:, None]


class _SmoothedLoss(torch.autograd.Function):
    """Computes the gradient, softmax minus smoothed target, in place in one (rows, V) tensor."""

    @staticmethod
    def forward(ctx, logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:  # type: ignore[no-untyped-def]
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        target_log_probs = log_probs.gather(-1, targets)
        ctx.save_for_backward(log_probs, targets)
        ctx.mark_non_differentiable(target_log_probs)
        ctx.smoothing = smoothing
        return -(1 - smoothing) * target_log_probs - smoothing * log_probs.mean(
            -1, keepdim=True
        ), target_log_probs

    @staticmethod
    def backward(ctx, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[no-untyped-def]
        log_probs, targets = ctx.saved_tensors
        logit_gradient = log_probs.exp_().sub_(ctx.smoothing / log_probs.shape[-1]).mul_(gradient)
        return logit_gradient.scatter_add_(-1, targets, (ctx.smoothing - 1) * gradient), None, None
