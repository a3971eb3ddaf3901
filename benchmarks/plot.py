"""A recovery's phases as a picture, in SVG."""

import statistics
from collections.abc import Mapping, Sequence

_COLOURS = {"notice": "#d55e00", "teardown": "#e69f00", "replan": "#009e73", "load": "#0072b2"}
_LEFT, _WIDTH, _ROW = 100, 520, 32


def svg(phases: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    """A bar for each fault, of the median of each phase."""
    medians = {
        fault: {name: statistics.median(run[name] for run in runs) for name in _COLOURS}
        for fault, runs in phases.items()
    }
    scale = _WIDTH / max(sum(each.values()) for each in medians.values())
    parts = []
    for number, (name, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 110 * number
        parts += [_box(x, 10, 14, 14, colour), _text(x + 20, 22, name)]
    for row, (fault, seconds) in enumerate(medians.items()):
        x, y = float(_LEFT), 40 + row * _ROW
        for name, value in seconds.items():
            parts.append(_box(x, y, value * scale, 22, _COLOURS[name]))
            x += value * scale
        parts += [_text(10, y + 16, fault), _text(x + 8, y + 16, f"{sum(seconds.values()):.1f} s")]
    width, height = _LEFT + _WIDTH + 60, 44 + len(medians) * _ROW
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="14">'
    )
    return "\n".join([opening, _box(0, 0, width, height, "white"), *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, words: str) -> str:
    return f'<text x="{x:.1f}" y="{y}">{words}</text>'
