"""`capcli train`"""

from typing import Any

from capcli.cli.console import show_fields, show_json
from capcli.cli.options import add_options
from capcli.config.training import TrainOptions
from capcli.runtime.process_group import ProcessGroup


@add_options(TrainOptions)
def train(explicit_options: dict[str, Any], as_json: bool) -> None:
    """Train a model to generate captions or to answer questions.

    Example: capcli train flickr8k --decoder transformer --name small
    """
    from capcli.api.train import train
    from capcli.workspace.layout import SEED_SEPARATOR

    result = train(**explicit_options)
    if not ProcessGroup.from_environment().is_main:
        return
    if as_json:
        show_json(result)
        return
    for run_result in result.seeds or [result]:
        scores = (
            f"{name} {value:.1f}" for name, value in run_result.best.items() if value is not None
        )
        speed = run_result.captions_per_second
        show_fields(
            {
                "Run": run_result.run,
                "Model": run_result.model,
                "Saved epoch": f"{run_result.best_epoch or 'none'} of {run_result.epochs}",
                "Validation": ", ".join(scores),
                "Training": f"{run_result.train_seconds:.0f} s",
                "Speed": f"{speed:,.{0 if speed >= 10 else 1}f} captions per second",
            }
        )
    if result.seeds:
        explicit_options["reporter"].note(
            f"`capcli compare {result.run.rpartition(SEED_SEPARATOR)[0]}` "
            "shows the mean over seeds."
        )
