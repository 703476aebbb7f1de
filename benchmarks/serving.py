"""The server's speed, memory and captions, beside those of `capcli caption`. It needs Linux.

python benchmarks/serving.py IMAGE_DIR MODEL [REQUESTS]
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np
from timing import disable_shared_store, print_header, print_row, run_capcli

import capcli
from capcli.runtime.allocator import retain_freed_memory

IMAGES, CLIENTS = 500, 8
INVALID_REQUESTS = [("", b"no image"), ("?beam=99", b"x"), ("", b"")]


def post_caption(port: int, body: bytes, query: str = "") -> dict:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", f"/caption{query}", body)
    return json.load(connection.getresponse())


def measure_seconds(work, *arguments) -> float:
    start_time = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start_time


def read_rss_megabytes(process: subprocess.Popen) -> int:
    return (
        int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
        // 1000
    )


def time_encoder(model: str, workspace: str) -> float:
    retain_freed_memory()
    encoder = capcli.Captioner.load(model, workspace=workspace).predictor.providers[0]._encoder
    pixels = np.zeros((1, encoder.recipe.image_size, encoder.recipe.image_size, 3), np.uint8)
    return median(measure_seconds(encoder.encode, pixels) for _ in range(50))


def time_server(
    server: subprocess.Popen,
    paths: list[Path],
    expected: list[str],
    requests: int,
    rate: float,
    encoding: float,
) -> None:
    port = int(next(filter(None, (re.search(r":(\d+)/", line) for line in server.stderr)))[1])
    bodies = [path.read_bytes() for path in paths]
    alone = median(measure_seconds(post_caption, port, body) for body in bodies[:60])
    print_row(
        "One warm request", f"{1000 * alone:.0f} ms", f"The encoder: {1000 * encoding:.0f} ms"
    )

    def is_equal(index: int) -> bool:
        if index % 4 == 0:
            query, body = INVALID_REQUESTS[index % 3]
            assert "detail" in post_caption(port, body, query)
        return (
            post_caption(port, bodies[index % len(bodies)])["caption"]
            == expected[index % len(bodies)]
        )

    equal, sizes, start_time = 0, [], time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for index, same in enumerate(pool.map(is_equal, range(requests)), 1):
            equal += same
            sizes += [read_rss_megabytes(server)] if index % (requests // 4) == 0 else []
    server_rate = requests / (time.perf_counter() - start_time)
    print_row(
        f"{CLIENTS} clients, images",
        f"{server_rate:.1f} /s",
        f"`caption`, once started: {rate:.1f} /s",
    )
    print_row("Captions equal to the command's", f"{equal:,} of {requests:,}", "")
    print_row("Memory after each quarter", ", ".join(f"{size} MB" for size in sizes), "")


def main(directory: str, model: str, requests: str = "2000") -> None:
    paths = sorted(Path(directory).glob("*.jpg"))[:IMAGES]
    with tempfile.TemporaryDirectory() as workspace, disable_shared_store():
        workspace_options = ["-m", model, "--workspace", workspace]
        one, every = (
            run_capcli("caption", paths[0], *workspace_options),
            run_capcli("caption", *paths, *workspace_options),
        )
        expected = [line.partition("\t")[2] for line in every.output.splitlines()]
        rate, encoding = (
            (len(paths) - 1) / (every.seconds - one.seconds),
            time_encoder(model, workspace),
        )
        print_header("Work", "Server", "Baseline")
        serve = [sys.executable, "-m", "capcli", "serve", "--port", "0", *workspace_options]
        with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
            try:
                time_server(server, paths, expected, int(requests), rate, encoding)
            finally:
                server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
