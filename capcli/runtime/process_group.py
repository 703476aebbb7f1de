"""Collective operations across torchrun processes, which must share one file system."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from capcli.errors import CapcliError, summarize_error

# Other ranks block while rank 0 downloads or reads data. A long timeout does not delay failure
# detection, because the socket of a terminated process closes immediately.
_PROCESS_GROUP_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class ProcessGroup:
    """The rank of this process and the world size. The defaults describe a single process."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls) -> ProcessGroup:
        world_size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
        return cls(int(os.environ["RANK"]), world_size) if world_size > 1 else cls()

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which reports progress and writes all files except shards."""
        return self.rank == 0

    def partition_items[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return the items that round-robin partitioning assigns to this rank."""
        return items[self.rank :: self.world_size]

    def gather[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every rank and return the results in rank order.

        A `CapcliError` or `OSError` on one rank is raised on all ranks as a `CapcliError`, so that
        no rank blocks indefinitely.
        """
        if self.world_size == 1:
            return [function()]
        from torch import distributed

        local_result: Any
        try:
            local_result = function()
        except (CapcliError, OSError) as error:
            local_result = error if isinstance(error, CapcliError) else CapcliError(str(error))
        results: list[Any] = [None] * self.world_size
        distributed.all_gather_object(results, local_result)
        for result in results:
            if isinstance(result, CapcliError):
                raise result
        return results

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on every rank."""
        return self.gather(lambda: function() if self.is_main else None)[0]  # type: ignore[return-value]

    def map[T](self, function: Callable[[Sequence[Any]], list[T]], items: Sequence[Any]) -> list[T]:
        """Apply `function` to each rank's partition, and return all results in `items` order."""
        results_by_rank = self.gather(lambda: function(self.partition_items(items)))
        return [
            results_by_rank[i % self.world_size][i // self.world_size] for i in range(len(items))
        ]


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def init_process_group(recovery_advice: str) -> Iterator[ProcessGroup]:
    """Yield the process group, initializing `torch.distributed` if there are several processes.

    A communication failure is raised as a `CapcliError` that includes `recovery_advice`.
    """
    process_group = ProcessGroup.from_environment()
    if process_group.world_size == 1:
        yield process_group
        return
    import torch
    from torch import distributed

    if not distributed.is_initialized():  # never destroyed, because later calls reuse it
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if gpu_count:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpu_count)
        # NCCL does not support two ranks on one GPU.
        has_gpu_per_rank = gpu_count >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        use_nccl = has_gpu_per_rank and distributed.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if use_nccl else "gloo"
        distributed.init_process_group(backend, timeout=_PROCESS_GROUP_TIMEOUT)
    try:
        yield process_group
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise CapcliError(
            f"Distributed communication failed on rank {process_group.rank} of "
            f"{process_group.world_size}. {recovery_advice} {summarize_error(error)}"
        ) from error
