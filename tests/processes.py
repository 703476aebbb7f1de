"""A multiprocessing context whose fork server preloads the slow imports."""

import multiprocessing

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(
    [
        "capcli.api.train",
        "capcli.features.encoders.encoder",
        "capcli.cli.app",
        "pytest",
        "torch._dynamo",
    ]
)
