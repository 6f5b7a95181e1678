"""Draws a chart as SVG."""

import io
import math
import textwrap
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from foredraft.workbench.report.blocks import Chart, Point, printable

_STYLE = {
    "text.parse_math": False,  # A dollar in a task's name is a dollar.
    "text.usetex": False,
    "svg.fonttype": "none",  # The browser has fonts for more scripts.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_WHISKER = "#444444"
_LINEAR_REACH = 3  # Times the largest value.


def svg(chart: Chart) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        bars = len(chart.groups) * (len(chart.series) + 0.7)
        height = min(max(1.2 + 0.17 * bars, 2.2), 40) if chart.groups else 3.8
        figure = Figure(figsize=(9, max(height, 0.6 + 0.25 * len(chart.series))), layout="tight")
        axes = figure.subplots()
        (_bars if chart.groups else _curves)(axes, chart)
        keys = [Patch(color=f"C{index}") for index in range(len(chart.series))]
        names = [_short(series.name) for series in chart.series]
        axes.legend(keys, names, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        figure.savefig(out := io.BytesIO(), format="svg", metadata={"Date": None})
    return out.getvalue()


def _bars(axes: Axes, chart: Chart) -> None:
    thickness = 1 / (len(chart.series) + 0.7)
    for index, series in enumerate(chart.series):
        for point in [*series.measured, *series.predicted]:
            at = point.x + (index - (len(chart.series) - 1) / 2) * thickness
            axes.barh(at, point.y, thickness, color=f"C{index}")
            if point.interval:
                axes.plot(point.interval, [at, at], color=_WHISKER, linewidth=1)
    axes.set_yticks(range(len(chart.groups)), [_short(group) for group in chart.groups])
    axes.invert_yaxis()
    axes.axvline(1, color=_WHISKER, linewidth=1, linestyle=":")
    _fit(axes, "x", chart, chart.axis)


def _curves(axes: Axes, chart: Chart) -> None:
    for index, series in enumerate(chart.series):
        color = f"C{index}"
        axes.plot([p.x for p in series.predicted], [p.y for p in series.predicted], color=color)
        for point in series.measured:
            _dot(axes, point, color)
    axes.axhline(1, color=_WHISKER, linewidth=1, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=chart.whole))
    axes.set_xlabel(chart.axis)
    _fit(axes, "y", chart, "speed-up")


def _dot(axes: Axes, point: Point, color: str) -> None:
    axes.plot(point.x, point.y, "o", color=color)
    if point.interval:
        axes.plot([point.x] * 2, point.interval, color=color, linewidth=1)


def _fit(axes: Axes, side: str, chart: Chart, label: str) -> None:
    """Shows every error bar whole. That of two runs can be so long that it would flatten all
    else, and the axis then turns logarithmic beyond the largest value."""
    points = [point for each in chart.series for point in (*each.measured, *each.predicted)]
    top = max([1, *(point.y for point in points)])
    widest = max([top, *(point.interval[1] for point in points if point.interval)])
    if widest > _LINEAR_REACH * top:
        knee = math.ceil(top)
        decades = math.ceil(math.log10(widest / knee))
        getattr(axes, f"set_{side}scale")("symlog", linthresh=knee, linscale=2 * decades)
        ticks = [*MaxNLocator(4).tick_values(0, knee)[:-1], knee, widest := knee * 10**decades]
        getattr(axes, f"set_{side}ticks")(ticks, [f"{tick:g}" for tick in ticks])
        label += f" (logarithmic above {knee})"
    axes.set(**{f"{side}lim": (0, 1.08 * widest), f"{side}label": label})


def _short(label: str) -> str:
    label = " ".join(printable(label).split())
    return textwrap.fill(label if len(label) <= 60 else f"{label[:20]}…{label[-39:]}", 40)
