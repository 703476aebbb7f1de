"""Self-critical training (Rennie et al. 2017), with CIDEr-D as the reward."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from capcli.config.training import Schedule
from capcli.evaluation.captions import CaptionScorer
from capcli.inference.search.constraints import SUPPRESSED_TOKENS, DecodingConstraints
from capcli.inference.search.sampling import sample_sequences
from capcli.models.decoders.interface import TrainableDecoder
from capcli.models.inputs import Inputs, PaddedCaptions
from capcli.models.layers.packing import Packing
from capcli.text.chat import ChatVocabulary
from capcli.text.vocabulary import END, PAD, Vocabulary
from capcli.training.loader import Batch
from capcli.training.objectives.base import Objective
from capcli.training.objectives.cross_entropy import CrossEntropy

SAMPLES_PER_IMAGE = 5
TEMPERATURE = 0.8

Samples = Sequence[Sequence[Sequence[int]]]  # token ids (B, K, T)


class SelfCritical(Objective[Inputs]):
    """REINFORCE on sampled captions, with the mean reward of the other samples as the baseline."""

    def __init__(
        self,
        decoder: TrainableDecoder,
        vocabulary: Vocabulary | ChatVocabulary,
        references: Sequence[Sequence[str]],
        max_length: int,
    ) -> None:
        super().__init__()
        self.decoder, self.constraints, self._vocabulary = (
            decoder,
            DecodingConstraints(1, max_length),
            vocabulary,
        )
        # Without the end token in the reward, the model learns to stop after "with a".
        self._scorer = CaptionScorer(references, ["cider"], append_end_token=True)

    def forward(self, batch: Batch[Inputs], progress: float) -> tuple[Tensor, Tensor]:
        """Return the policy-gradient loss per token, and the mean reward times 100."""
        self.decoder.eval()  # dropout would make the trained and sampled policies differ
        with torch.no_grad():
            hypotheses = sample_sequences(
                self.decoder, batch.inputs, self.constraints, SAMPLES_PER_IMAGE, TEMPERATURE
            )
        torch.clear_autocast_cache()  # it holds weights that were cast without a gradient
        samples = [
            [hypothesis.tokens for hypothesis in image_hypotheses]
            for image_hypotheses in hypotheses
        ]
        device = batch.inputs.features.device
        rewards = self.compute_rewards(samples, batch.record_indices).to(device)
        baseline = (rewards.sum(1, keepdim=True) - rewards) / (SAMPLES_PER_IMAGE - 1)
        captions = PaddedCaptions.from_tokens(samples, device)
        loss = -((rewards - baseline) * self.compute_log_probs(batch.inputs, captions)).sum()
        return loss / captions.mask.sum(), 100 * rewards.mean()

    def compute_rewards(self, samples: Samples, record_indices: Sequence[int]) -> Tensor:
        """Return the CIDEr-D (B, K) of `samples` against the references at `record_indices`."""
        texts = [self._vocabulary.decode(ids) for image_samples in samples for ids in image_samples]
        reference_indices = np.repeat(record_indices, len(samples[0]))
        (scores,) = self._scorer.measure(texts, reference_indices).statistics.values()
        return torch.from_numpy(scores[:, 0]).float().view(len(samples), -1)

    def compute_log_probs(self, inputs: Inputs, captions: PaddedCaptions) -> Tensor:
        """Return the captions' log-probabilities (B, K) under the exact sampling distribution.

        That includes the temperature, the banned tokens and the length constraints.
        """
        positions = torch.arange(captions.targets.shape[-1], device=captions.targets.device)
        # An end token at `max_length` was forced, not sampled.
        is_sampled = captions.mask & (positions < self.constraints.max_length)
        outputs, packing = (
            self.decoder.run_teacher_forcing(inputs, captions.tokens).outputs,
            Packing(is_sampled),
        )
        targets = captions.targets.masked_fill(~is_sampled, PAD)
        is_too_short = (positions < self.constraints.min_length).expand_as(is_sampled)
        rows = (packing.pack(tensor.flatten(0, 2)) for tensor in (outputs, targets, is_too_short))
        token_log_probs = self.decoder.map_logits(_compute_sampling_log_probs, *rows)
        return packing.unpack(token_log_probs).view(is_sampled.shape).sum(-1)


class CrossEntropyThenSCST(CrossEntropy):
    """Cross-entropy, followed by self-critical training for the last `scst_epochs` epochs."""

    def __init__(self, self_critical: SelfCritical, schedule: Schedule) -> None:
        super().__init__(self_critical.decoder, schedule)
        # Registering the module itself would duplicate the decoder's weights in checkpoints.
        self._self_critical_forward = self_critical.forward

    def forward(self, batch: Batch[Inputs], progress: float) -> tuple[Tensor, Tensor]:
        objective, phase_progress = self.schedule.get_phase(progress)
        return (
            self._self_critical_forward(batch, phase_progress)
            if objective == "scst"
            else super().forward(batch, phase_progress)
        )


def _compute_sampling_log_probs(logits: Tensor, targets: Tensor, is_too_short: Tensor) -> Tensor:
    logits = logits.float() / TEMPERATURE
    logits[:, list(SUPPRESSED_TOKENS)] = -torch.inf
    logits[:, END].masked_fill_(is_too_short, -torch.inf)
    return -nn.functional.cross_entropy(logits, targets, reduction="none", ignore_index=PAD)
