"""Training on generated data of Flickr8k's size, ten times that, and COCO's. Linux only.

    python benchmarks/scale.py SCRATCH_DIR

It needs 25 GB of disk there. The model and vocabulary are the same at every size.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from timing import print_header, print_row, run_python

import capcli

SIZES = {6000: 1000, 70_000: 5000, 113_287: 5000}  # training images -> images in val and in test
STEPS = 40


class StepTimer(capcli.Reporter):
    def __init__(self) -> None:
        self.times: list[float] = []

    def status(self, text: str) -> None:  # after each step
        self.times.append(time.time())
        if len(self.times) > STEPS:
            self.private = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            raise KeyboardInterrupt


def time_first_steps(workspace: str, name: str, start_time: str) -> None:
    timer = StepTimer()
    with contextlib.suppress(KeyboardInterrupt):
        capcli.train(
            name, width=256, batch_size=24, device="cpu", workspace=workspace, reporter=timer
        )
    rate = STEPS * 24 * 5 / (timer.times[-1] - timer.times[0])
    first = timer.times[0] - float(start_time)
    print(json.dumps({"first": first, "rate": rate, "private": int(timer.private) / 1e6}))


def evict_page_cache(store: Path) -> None:
    """Evict the shards from the page cache, to simulate a store far larger than memory."""
    for shard in store.glob("*/*.h5"):
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(scratch: str) -> None:
    from generated import RECIPE, generate_dataset

    from capcli.workspace.layout import Workspace

    os.environ.pop("CAPCLI_STORE", None)
    print_header(
        "Images", "Store", "First step", "Private memory", "Captions per second", "From disk"
    )
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        layout = Workspace(directory)
        for training, holdout_count in SIZES.items():
            generate_dataset(layout, str(training), training, holdout_count, words=2539)
            evict_page_cache(layout.store)
            # The second run meets the same batches, now in the page cache.
            cold, warm = (
                run_python(__file__, directory, training, time.time()).json for _ in range(2)
            )
            images = training + 2 * holdout_count
            print_row(
                f"{images:,}",
                f"{images * RECIPE.bytes_per_image / 1e9:.1f} GB",
                f"{cold['first']:.1f} s",
                f"{cold['private']:.1f} GB",
                f"{warm['rate']:.0f}",
                f"{cold['rate'] / warm['rate']:.0%}",
            )


if __name__ == "__main__":
    arguments = sys.argv[1:] or sys.exit(__doc__)
    main(*arguments) if len(arguments) == 1 else time_first_steps(*arguments)
