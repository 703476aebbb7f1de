"""The active hypotheses of a search."""

from typing import NamedTuple

import torch
from torch import Tensor

from capcli.inference.search.constraints import DecodingConstraints, is_finished
from capcli.models.decoders.interface import Decoder, map_tensors, repeat_state
from capcli.text.vocabulary import START, UNKNOWN

# Minimum fraction of finished images to remove at once, since each removal copies the context of
# the remaining images.
_MIN_REMOVAL_FRACTION = 0.1


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...]  # without the start and end tokens
    log_prob: float  # under the unconstrained model, including the end token


class Frontier:
    """K hypotheses per image. An image is removed from the batch after all K have finished."""

    def __init__[InputT](
        self,
        decoder: Decoder[InputT],
        inputs: InputT,
        constraints: DecodingConstraints,
        hypothesis_count: int,
    ) -> None:
        self._decoder, self._constraints = decoder, constraints
        self._context, state = decoder.init_state(inputs)
        state_tensor = state[0]
        while isinstance(state_tensor, tuple):
            state_tensor = state_tensor[0]
        image_count, device = len(state_tensor), state_tensor.device
        self._state = repeat_state(state, hypothesis_count)
        self._history = torch.full((image_count, hypothesis_count, 1), START, device=device)
        self._image_indices = torch.arange(image_count)
        self.total_log_probs = torch.zeros(image_count, hypothesis_count, device=device)
        self._finished: list[list[tuple[int, Hypothesis]]] = [[] for _ in range(image_count)]

    def __bool__(self) -> bool:
        return len(self._image_indices) > 0

    @property
    def results(self) -> list[list[Hypothesis]]:
        """Each image's finished hypotheses by beam index, including those pruned later."""
        return [[hypothesis for _, hypothesis in sorted(entries)] for entries in self._finished]

    def compute_next_log_probs(self) -> Tensor:
        """Advance the decoder. Return log-probabilities (B, K, V), -inf for forbidden tokens."""
        output = self._decoder(self._history[..., -1:], self._context, self._state)
        self._state = output.state
        log_probs = self._decoder.compute_logits(output.outputs[:, :, 0]).float().log_softmax(-1)
        return self._constraints.apply(log_probs, self._history)

    def extend(
        self, tokens: Tensor, total_log_probs: Tensor, parents: Tensor | None = None
    ) -> None:
        """Append `tokens` to the hypotheses that `parents` selects, or else to the current ones.

        All arguments have shape (B, K).
        """
        rows = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
        if parents is not None:
            rows = rows.gather(1, parents)
        parent_history = self._history.flatten(0, 1)[rows]
        self._history, self.total_log_probs = (
            torch.cat([parent_history, tokens[..., None]], -1),
            total_log_probs,
        )
        finished, was_finished = torch.stack(
            [is_finished(self._history), is_finished(parent_history)]
        ).cpu()
        self._record_finished(finished & ~was_finished)
        is_image_finished = finished.all(1)
        should_remove = is_image_finished.sum() >= _MIN_REMOVAL_FRACTION * len(is_image_finished)
        if should_remove:
            self._remove_images(is_image_finished)
            rows = rows[~is_image_finished]
        if should_remove or parents is not None:
            self._state = map_tensors(
                lambda part: part.index_select(0, rows.flatten()), self._state
            )

    def _record_finished(self, newly_finished: Tensor) -> None:
        rows, beam_indices = newly_finished.nonzero(as_tuple=True)
        if len(rows):
            columns = (
                self._image_indices[rows],
                beam_indices,
                self._history[newly_finished],
                self.total_log_probs[newly_finished],
            )
            for image, beam_index, tokens, log_prob in zip(
                *(column.tolist() for column in columns), strict=True
            ):
                content_tokens = tuple(token for token in tokens if token > UNKNOWN)
                self._finished[image].append((beam_index, Hypothesis(content_tokens, log_prob)))

    def _remove_images(self, is_image_finished: Tensor) -> None:
        self._image_indices = self._image_indices[~is_image_finished]
        active_indices = (~is_image_finished).nonzero()[:, 0].to(self.total_log_probs.device)
        self._history, self.total_log_probs = (
            self._history[active_indices],
            self.total_log_probs[active_indices],
        )
        self._context = map_tensors(
            lambda part: part.index_select(0, active_indices), self._context
        )
