"""Rendering of results as figures, tables and HTML reports."""

from pathlib import Path

from capcli.config.options import PathLike
from capcli.errors import UsageError
from capcli.outputs.overwrite_guard import Outputs


def check_report_path(outputs: Outputs, report: PathLike | None) -> None:
    if report is not None:
        if Path(report).suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--report {report} must be an .html file.")
        outputs.check_path(Path(report))
