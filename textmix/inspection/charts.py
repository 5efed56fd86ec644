"""The page's charts, as inline SVG."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import StepPatch
from matplotlib.ticker import EngFormatter, PercentFormatter

_BLUE = "#3b74b8"
_ORANGE = "#dd7a2a"
_GREEN = "#69b39b"
_INK = "#30363d"
_BARS = 12
_LAYERS = [_BLUE, _ORANGE, _GREEN, "#b97fb5", "#d9c04e", "#8cc0e8", "#c85a5a", "#a9b1ba"]
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, which matplotlib escapes.
    "svg.hashsalt": "textmix",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_styled = matplotlib.rc_context(_STYLE)


def _svg(figure: Figure) -> Markup:
    out = io.StringIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The browser has fonts.
        figure.savefig(out, format="svg", metadata=metadata, transparent=True)
    text = out.getvalue()
    return Markup(text[text.index("<svg") :])


def _short(name: str) -> str:
    return name if len(name) <= 28 else f"…{name[-27:]}"


def _halves(histogram: list[float]) -> list[tuple[np.ndarray, np.ndarray, str]]:
    """Returns heights, edges and colour: up to the cut-off, which is at 1, and after it."""
    bins = len(histogram) // 2
    heights = np.array(histogram)
    edges = np.arange(2 * bins + 2) / bins
    return [(heights[:bins], edges[: bins + 1], _BLUE), (heights[bins:], edges[bins:], _ORANGE)]


@_styled
def histogram(feature: Mapping[str, Any]) -> Markup:
    figure = Figure((4.6, 2.1), layout="constrained")
    limit = feature["limit"]
    axes = figure.subplots()
    for heights, edges, colour in _halves(feature["histogram"]):
        axes.stairs(heights, edges * limit, fill=True, color=colour)
    axes.axvline(limit, color=_INK, linestyle="--", linewidth=1)
    axes.annotate(
        f"cut-off: {limit:,}", (limit, 1), (4, -9), ("data", "axes fraction"), "offset points"
    )
    ticks = sorted({round(limit * half / 2) for half in range(5)})
    axes.set_xticks(ticks, [*(f"{tick:,}" for tick in ticks[:-1]), f"{ticks[-1]:,}+"])
    axes.set(xlabel="tokens before trimming", ylabel="examples", xlim=(0, edges[-1] * limit))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


@_styled
def small_histogram(feature: Mapping[str, Any]) -> Markup:
    """Has no axes, which take twenty times as long to draw. The cut-off is the line."""
    figure = Figure((1.5, 0.3))
    halves = _halves(feature["histogram"])
    top = max(feature["histogram"])
    end = halves[1][1][-1]
    for heights, edges, colour in halves:
        figure.add_artist(StepPatch(heights / top, edges / end, facecolor=colour, linewidth=0))
    figure.add_artist(Line2D([1 / end] * 2, [0, 1], color=_INK, linewidth=0.8, linestyle="--"))
    return _svg(figure)


@_styled
def shares(tasks: list[Mapping[str, Any]]) -> Markup:
    """Draws the largest tasks. The table has them all."""
    tasks = sorted(tasks, key=lambda task: -max(task["example_share"], task["token_share"]))[:_BARS]
    names = [_short(task["name"]) for task in tasks]
    figure = Figure((4.6, max(2.1, 0.7 + 0.24 * len(tasks))), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(tasks))
    for shift, unit, colour in [(-0.19, "example", _BLUE), (0.19, "token", _GREEN)]:
        widths = [task[f"{unit}_share"] for task in tasks]
        axes.barh(places + shift, widths, 0.38, color=colour, label=f"by {unit}s")
    axes.set_yticks(places, names)
    axes.invert_yaxis()
    axes.locator_params("x", nbins=4)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return _svg(figure)


@_styled
def shares_over_steps(run: Mapping[str, Any], tasks: list[Mapping[str, Any]]) -> Markup:
    """Stacks the tasks' shares of the tokens. The smallest tasks are drawn as one."""
    tasks = sorted(tasks, key=lambda task: -task["tokens"])
    names = [_short(task["name"]) for task in tasks]
    layers = [np.array(task["span_shares"]) for task in tasks]
    if len(tasks) > len(_LAYERS):
        last = len(_LAYERS) - 1
        names[last:] = [f"{len(tasks) - last} others"]
        layers[last:] = [np.sum(layers[last:], axis=0)]

    figure = Figure((6.4, 2.3), layout="constrained")
    axes = figure.subplots()
    edges = [0, *run["span_ends"]]
    bottom = np.zeros(len(run["span_ends"]))
    patches = []
    for layer, colour in zip(layers, _LAYERS, strict=False):
        patches.append(axes.stairs(bottom + layer, edges, baseline=bottom, fill=True, color=colour))
        bottom = bottom + layer
    for end in set(run["stage_ends"]) - {run["steps"]}:
        axes.axvline(end, color=_INK, linestyle="--", linewidth=1)

    axes.set(xlabel="step", ylabel="tokens", xlim=(0, edges[-1]), ylim=(0, 1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params("x", integer=True)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(patches[::-1], names[::-1], loc="outside right upper", frameon=False)
    return _svg(figure)


@_styled
def context(context: Mapping[str, Any]) -> Markup:
    figure = Figure((4.6, 2.1), layout="constrained")
    axes = figure.subplots()
    points, at_least = zip(*context["at_least"], strict=True)
    axes.fill_between(points, at_least, color=_GREEN, linewidth=0)
    axes.set(xlabel="earlier tokens of the same segment, at least", ylabel="tokens")
    axes.set(xlim=(0, context["limit"]), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)
