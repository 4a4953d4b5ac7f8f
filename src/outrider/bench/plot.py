"""A comparison as a picture."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from outrider.bench.comparison import Comparison
from outrider.files.writing import write_whole


def save_plot(
    path: Path, panels: Mapping[str, Comparison], highlighted: Callable[[str], bool]
) -> None:
    """Draw each mode's overall speed as a bar and its tasks as dots, in one panel per title."""
    # Names are the user's text, so dollar signs in them are not formulas.
    settings = matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"})
    with settings, warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        bars = sum(len(comparison.modes) for comparison in panels.values())
        figure = Figure(figsize=(8, 0.34 * bars + 0.7 * len(panels) + 0.4), layout="constrained")
        grid = figure.subplots(len(panels), sharex=True, squeeze=False)
        for axes, (title, comparison) in zip(grid.flat, panels.items(), strict=True):
            for row, mode in enumerate(comparison.modes):
                speed = comparison.speed(mode)
                colour = "#f5a25d" if highlighted(mode) else "#c3cad3"
                axes.barh(row, speed, color=colour, height=0.72)
                tasks = [comparison.speed(mode, task) for task in comparison.tasks]
                axes.plot(tasks, [row] * len(tasks), ".", color="#333333", markersize=3)
                axes.text(0, row, f" {speed:.1f}", va="center", fontweight="bold")
            labels = [mode if len(mode) <= 40 else f"…{mode[-39:]}" for mode in comparison.modes]
            axes.set_yticks(range(len(labels)), labels)
            axes.invert_yaxis()
            axes.set_title(title, loc="left")
            axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("decode tokens per second (bars: geometric mean; dots: tasks)")
        with write_whole(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=150)
