"""Training and beam search on a GPU beside the peer's, on generated data. Nothing is downloaded.

python benchmarks/gpu.py PEER_CHECKOUT [PRECISION]
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
from generated import generate_dataset
from models import compare_models
from timing import print_header

from capcli.workspace.layout import Workspace


def main(peer: str, precision: str = "auto") -> None:
    os.environ.pop("CAPCLI_STORE", None)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, precision {precision}\n")
    print_header("Work", "capcli", "Baseline", "Ratio")
    with tempfile.TemporaryDirectory() as directory:
        generate_dataset(
            Workspace(directory), "generated", training=6000, holdout_count=2000, words=2539
        )
        hardware = "--device", "cuda", "--precision", precision
        compare_models(Path(peer), Path(directory), "generated", 7, *hardware)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
