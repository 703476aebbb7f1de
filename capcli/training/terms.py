"""Read a model's terms of use, which derived models inherit. This does not import torch."""

from pathlib import Path

from capcli.evaluation.lineage import trace_lineage
from capcli.workspace.layout import STARTER_PATH, STARTER_SMALL_PATH, ModelSource
from capcli.workspace.model_summary import describe_model


def read_terms(model: ModelSource) -> tuple[str, ...]:
    """Return the terms in the model's file and those of any starter in its run's lineage.

    Files before format version 3 hold no terms, so only their runs show that they have some.
    """
    starts = [Path(config.start or "") for config in trace_lineage(model).values()]
    # The starters' directory moves with the installation.
    paths = [
        starter
        for starter in (STARTER_PATH, STARTER_SMALL_PATH)
        if any(start.parts[-2:] == starter.parts[-2:] for start in starts)
    ]
    if Path(model).is_file():
        paths.append(Path(model))
    return tuple(dict.fromkeys(term for path in paths for term in describe_model(path)["terms"]))
