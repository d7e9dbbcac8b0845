"""Draws the README's chart."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

PANEL_TITLES = ("CPU per request", "Delay to the first token")
FASTER_COLOR = "#2a7f62"
SLOWER_COLOR = "#b5654a"


def draw_chart(ratios: dict[str, tuple[float, float]], path: Path) -> None:
    """Write a bar chart to `path`. `ratios` has the CPU and first-token latency ratios to SMG, by workload."""
    names = sorted(ratios, key=ratios.get, reverse=True)
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        values = [ratios[name][column] for name in names]
        bars = axes.barh(names, values, color=[FASTER_COLOR if value < 1 else SLOWER_COLOR for value in values])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=1, linestyle=":")
        axes.set(title=PANEL_TITLES[column], xlabel="tokenbus ÷ SMG (lower is better)", xlim=(0, max(1, *values) * 1.2))
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenbus"}):
        figure.savefig(path, metadata={"Date": None})
