"""Build training batches bucketed by caption length, and prefetch them in a thread."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from capcli.dataset.records import Record
from capcli.errors import CapcliError, format_truncated_list
from capcli.models.cases import split_by_memory_budget
from capcli.models.inputs import PaddedCaptions, pad_prompts
from capcli.runtime.prefetch import prefetch
from capcli.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from capcli.text.chat import ChatVocabulary
from capcli.text.vocabulary import END, Vocabulary

_MAX_CAPTIONS_PER_ITEM = 5  # an image with more becomes several items, so that K stays small
_BATCHES_PER_SORT_POOL = 50
_PREFETCH_BATCH_COUNT = 4


class TensorContainer(Protocol):
    def map(self, transform: Callable[[Tensor], Tensor]) -> Self: ...


# Loads records and their prompts as `Inputs`, or as pixels for encoder fine-tuning.
type InputLoader[Loaded: TensorContainer] = Callable[[Sequence[Record], Tensor | None], Loaded]


@dataclass(frozen=True)
class Batch[Loaded: TensorContainer]:
    """One rank's shard of a training batch."""

    inputs: Loaded
    captions: PaddedCaptions
    caption_count: int  # over all ranks
    record_indices: Sequence[int] = ()  # indices into `TrainingSet.records`
    # Ranks average their gradients, so each scales its mean loss by its fraction of the tokens.
    weight: float = 1.0

    def map(self, transform: Callable[[Tensor], Tensor]) -> Batch[Loaded]:
        captions = PaddedCaptions(*map(transform, self.captions))
        return replace(self, inputs=self.inputs.map(transform), captions=captions)


class TrainingSet:
    """Tokenized training data. Each item is a record with up to five captions or answers."""

    def __init__(
        self,
        records: Sequence[Record],
        vocabulary: Vocabulary | ChatVocabulary,
        prompts: Sequence[str] = (),
        row_counts: Sequence[int] = (),
        encode_target: Callable[[str], list[int]] | None = None,  # default: `vocabulary.encode`
    ) -> None:
        """Tokenize `records`. `prompts` and `row_counts` (feature rows) are per record."""
        self.records, self.vocabulary = records, vocabulary
        self._prompts = [vocabulary.encode_prompt(text) for text in prompts if text]
        self._record_indices: list[int] = []
        self._captions: list[list[list[int]]] = []
        for record_index, record in enumerate(records):
            encoded = list(map(encode_target or vocabulary.encode, record.captions))
            for start in range(0, len(encoded), _MAX_CAPTIONS_PER_ITEM):
                self._record_indices.append(record_index)
                self._captions.append(encoded[start : start + _MAX_CAPTIONS_PER_ITEM])
        self.lengths = np.array([max(map(len, captions)) for captions in self._captions])
        self._row_counts = np.array(row_counts)[self._record_indices] if row_counts else None

    def check_lengths(self, max_tokens: int) -> None:
        too_long_ids = {
            self.records[self._record_indices[i]].id
            for i in np.flatnonzero(self.lengths > max_tokens)
        }
        if too_long_ids:
            raise CapcliError(
                f"This model trains on texts of at most {max_tokens:,} tokens. Shorten the texts "
                f"of {format_truncated_list(sorted(map(str, too_long_ids)))}, "
                "or train a model from scratch."
            )

    def plan_epoch(self, batch_size: int, seed: int, epoch_index: int) -> list[np.ndarray]:
        """Return each batch's item indices. They are deterministic, so that resuming is exact."""
        generator = np.random.default_rng([seed, epoch_index])
        order = generator.permutation(len(self.lengths))
        # No bucketing: answers of equal length have the same type, and such batches train poorly.
        if self.records[0].question:
            return self._split_into_batches(order, batch_size)
        batches = []
        for pool in _split_into_chunks(order, batch_size * _BATCHES_PER_SORT_POOL):
            # Jitter varies the batches between epochs when the whole dataset is one pool.
            lengths = self.lengths[pool] * generator.uniform(1, 1.1, len(pool))
            sort_order = np.argsort(lengths)
            if self._row_counts is not None:  # bucket by row count, in powers of two
                sort_order = np.lexsort((lengths, np.ceil(np.log2(self._row_counts[pool]))))
            batches += self._split_into_batches(pool[sort_order], batch_size)
        return [batches[i] for i in generator.permutation(len(batches))]

    def build_batch[Loaded: TensorContainer](
        self,
        items: np.ndarray,
        load: InputLoader[Loaded],
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> Batch[Loaded]:
        """Load this rank's shard of the batch with the item indices `items`."""
        all_items = items.tolist()
        shard = process_group.partition_items(all_items)
        local_items = shard or all_items[:1]  # a rank with an empty shard steps with weight 0
        record_indices = [self._record_indices[item] for item in local_items]
        prompt_ids = (
            pad_prompts([self._prompts[i] for i in record_indices]) if self._prompts else None
        )
        return Batch(
            load([self.records[i] for i in record_indices], prompt_ids),
            PaddedCaptions.from_tokens([self._captions[item] for item in local_items]),
            sum(len(self._captions[item]) for item in all_items),
            record_indices,
            process_group.world_size
            * self._count_target_tokens(shard)
            / self._count_target_tokens(all_items),
        )

    def sample_records(self, size: int) -> list[Record]:
        """Return evenly spaced records: at least `size`, if there are that many items."""
        return [
            self.records[i]
            for i in self._record_indices[:: max(1, len(self._record_indices) // size)]
        ]

    def count_tokens(self) -> Tensor:
        """Return the target token counts (V), with add-one smoothing."""
        captions = list(chain.from_iterable(self._captions))
        tokens = np.fromiter(chain.from_iterable(captions), np.int64)
        counts = np.bincount(tokens, minlength=self.vocabulary.size) + 1
        counts[END] += len(captions)
        return torch.from_numpy(counts)

    def _split_into_batches(self, items: np.ndarray, batch_size: int) -> list[np.ndarray]:
        if self._row_counts is None:
            return _split_into_chunks(items, batch_size)
        batches = []
        for chunk in _split_into_chunks(items, batch_size):
            token_counts = [int(self.lengths[item]) * len(self._captions[item]) for item in chunk]
            batches += [
                chunk[part]
                for part in split_by_memory_budget(self._row_counts[chunk].tolist(), token_counts)
            ]
        return batches

    def _count_target_tokens(self, items: Sequence[int]) -> int:
        return sum(len(caption) + 1 for item in items for caption in self._captions[item])


@dataclass(frozen=True)
class BatchLoader[Loaded: TensorContainer]:
    """Prefetches batches for the training step, and moves them to the device."""

    training_set: TrainingSet
    load: InputLoader[Loaded]
    device: torch.device
    process_group: ProcessGroup

    def iterate_batches(self, items: Sequence[np.ndarray]) -> Iterator[Batch[Loaded]]:
        on_cuda = self.device.type == "cuda"

        def prepare(batch_items: np.ndarray) -> Batch[Loaded]:
            batch = self.training_set.build_batch(batch_items, self.load, self.process_group)
            return batch.map(lambda tensor: tensor.contiguous().pin_memory()) if on_cuda else batch

        for batch in prefetch(prepare, items, _PREFETCH_BATCH_COUNT):
            yield batch.map(lambda tensor: tensor.to(self.device, non_blocking=on_cuda))


def _split_into_chunks(items: np.ndarray, size: int) -> list[np.ndarray]:
    return [items[start : start + size] for start in range(0, len(items), size)]
