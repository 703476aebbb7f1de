"""Training and beam search beside the peer's, at the same widths on the same features."""

from pathlib import Path

from timing import BENCHMARK_DIRECTORY, print_rates, run_capcli, run_python

PAIRS = (("soft", 512, "Att2in2"), ("transformer", 256, "its transformer"))


def compare_models(peer: Path, workspace: Path, dataset: str, epochs: int, *hardware: str) -> None:
    common_flags = "--workspace", workspace, "--json", *hardware
    for decoder, width, name in PAIRS:
        baseline_result = run_python(
            BENCHMARK_DIRECTORY / "peer.py", peer, workspace, dataset, decoder, width, hardware[1]
        ).json
        size = "--decoder", decoder, "--width", width
        schedule = "--objective", "xe", "--batch-size", 32, "--epochs", epochs, "--patience", epochs
        trained = run_capcli("train", dataset, *size, *schedule, *common_flags).json
        label = " ".join(map(str, size))
        print_rates(
            f"`train {label}`, captions",
            trained["captions_per_second"],
            name,
            baseline_result["train"],
        )
        # A barely trained model's captions are short, and would flatter the search.
        search = "--beam", 3, "--min-length", 10, "--max-length", 20
        scored = run_capcli("evaluate", dataset, "-m", trained["run"], *search, *common_flags).json
        rate, words = (
            scored["images"] / scored["decode_seconds"],
            scored["diversity"]["mean_length"],
        )
        print_rates(
            f"Beam 3, {decoder}, {words:.0f} words, images", rate, name, baseline_result["beam"]
        )
