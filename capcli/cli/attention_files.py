"""The files that `--attention DIR` writes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from capcli.config.options import PathLike
from capcli.progress import Reporter

if TYPE_CHECKING:
    from capcli.media.attention import Attention
    from capcli.outputs.overwrite_guard import Outputs


def plan_attention_paths(
    names: Iterable[str], directory: PathLike | None, outputs: Outputs
) -> list[Path]:
    """Return a unique, writable figure path per name. The suffix avoids replacing an image."""
    if directory is None:
        return []
    stem_counts: Counter[str] = Counter()
    paths = []
    for name in names:
        stem = re.sub(r'[\\/:*?"<>|\0]', "_", name)[:200]  # an id may be any text
        stem_counts[stem.lower()] += 1
        occurrence = stem_counts[stem.lower()]
        paths.append(
            Path(directory) / f"{stem}.attention{'' if occurrence == 1 else f'-{occurrence}'}.png"
        )
        outputs.check_path(paths[-1])
    return paths


def write_attention_figure(
    case: Sequence[Path],
    attention: Attention,
    output_path: Path,
    outputs: Outputs,
    reporter: Reporter,
) -> None:
    from capcli.media.views import list_view_paths
    from capcli.report.attention import render_attention_figure

    figure, unrenderable_words = render_attention_figure(list_view_paths(case), attention)
    outputs.write(output_path, figure)
    if unrenderable_words:
        reporter.note(
            f"No installed font can render {unrenderable_words[0]}, so {output_path} shows numbers "
            "for such words. Install a font for this script, such as Noto Sans."
        )
