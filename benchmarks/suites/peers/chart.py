"""Draws tokenloom's lead over the fastest peer as bars, in SVG."""

from collections.abc import Sequence
from html import escape

_LABELS, _BARS, _VALUES, _LINE, _TOP = 290, 340, 150, 20, 50
_GOOD, _SHORT, _BEHIND = "#2a7f62", "#7a93ad", "#c4513d"


def draw(bars: Sequence[tuple[str, float, float | None, str]]) -> str:
    """A bar is a label, a ratio, its target and the peer's name."""
    width, height = _LABELS + _BARS + _VALUES, _TOP + _LINE * len(bars) + 10
    unit = _BARS / max(2, *(ratio for _, ratio, _, _ in bars))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="18" font-weight="bold">tokenloom over the fastest peer. A tick marks the target.</text>',
    ]
    for index, (label, ratio, target, peer) in enumerate(bars):
        y, colour = _TOP + _LINE * index, _BEHIND if ratio < 1 else _SHORT if ratio < (target or 1) else _GOOD
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 11}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{ratio * unit:.0f}" height="14" fill="{colour}"/>',
            f'<text x="{_LABELS + _BARS + 8}" y="{y + 11}">{ratio:.2f}x {escape(peer)}</text>',
        ]
        if target:
            parts.append(f'<path d="M{_LABELS + target * unit:.0f} {y - 2}v18" stroke="black" stroke-width="2"/>')
    level = f"{_LABELS + unit:.0f}"
    parts += [
        f'<path d="M{level} {_TOP - 8}V{height - 8}" stroke="#333" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{_TOP - 12}" text-anchor="middle">1x</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])
