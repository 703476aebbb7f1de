"""Order-preserving prefetching in background threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    buffer_size: int,
    thread_count: int = 1,
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computing up to `buffer_size` in advance."""
    queue: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            queue.append(pool.submit(function, item))
            if len(queue) > buffer_size:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
