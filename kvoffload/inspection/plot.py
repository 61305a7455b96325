"""Hit rate against capacity, as a small SVG picture."""

import math
from collections.abc import Sequence
from html import escape

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 670, 40, 340
_LABEL_PIXELS = 72
_CURVES = (("kvoffload", "#4878b8"), ("LRU", "#8a93a3"), ("optimum", "#4c9a62"))


def hit_rate_svg(points: Sequence[tuple[int, str, float, float, float]], unit: str) -> str:
    """Draw hit rate against capacity, on a logarithmic axis. A point is a capacity, its label and the `_CURVES`."""
    low, high = (math.log(max(1, points[end][0])) for end in (0, -1))
    tenths = max(1, math.ceil(10 * max(max(point[2:]) for point in points)))

    def x(capacity: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * ((math.log(max(1, capacity)) - low) / (high - low) if high > low else 0.5)

    def y(rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * rate * 10 / tenths

    def text(at_x: float, at_y: float, content: str, anchor: str = "middle") -> str:
        return f'<text x="{at_x:.0f}" y="{at_y:.0f}" text-anchor="{anchor}">{escape(content)}</text>'

    shapes = [text(_LEFT, 20, "Share of prompt tokens served from the store", "start")]
    shapes.append(text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, f"capacity{unit}"))
    for rate in (tenth / 10 for tenth in range(tenths + 1)):
        shapes.append(f'<path d="M{_LEFT} {y(rate):.0f}H{_RIGHT}" stroke="#dfe3ea"/>')
        shapes.append(text(_LEFT - 10, y(rate) + 4, f"{rate:.0%}", "end"))
    for number, (name, colour) in enumerate(_CURVES):
        line = " ".join(f"{x(point[0]):.1f},{y(point[2:][number]):.1f}" for point in points)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.append(f'<path d="M{(left := _RIGHT - 270 + 95 * number)} 16h18" stroke="{colour}" stroke-width="2"/>')
        shapes.append(text(left + 22, 20, name, "start"))
    labelled = -math.inf
    for capacity, label, rate, _, _ in points:
        shapes.append(f'<circle cx="{x(capacity):.1f}" cy="{y(rate):.1f}" r="4" fill="#4878b8"/>')
        if x(capacity) - labelled >= _LABEL_PIXELS - 12:
            labelled = x(capacity)
            shapes += [text(labelled, _BOTTOM + 20, label), text(labelled, y(rate) - 10, f"{rate:.1%}")]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" '
        'font-size="12" fill="#1c2330">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
