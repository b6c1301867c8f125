"""Draws a ranking: a row for each variant, with its runs, their mean and its interval."""

from collections.abc import Sequence
from xml.etree import ElementTree

from heldout.formats.base import printable
from heldout_app.evaluator.sweep.ranking import Standing, method
from heldout_control.console.plot import ticks_between

_ROW, _TOP, _SCALE, _LETTER = 36, 48, 480, 8  # in pixels
_INK, _GREY, _BLUE, _RED = "#1b1f24", "#6a737d", "#0b5cad", "#b3261e"


def svg(title: str, ranking: Sequence[Standing]) -> bytes:
    labels = [f"{s.rank}. {s.variant}" if s.rank else s.variant for s in ranking]
    left, bottom = 32 + _LETTER * max(map(len, labels)), _TOP + _ROW * len(ranking)
    width, height = max(left + _SCALE + 160, 32 + _LETTER * len(title)), bottom + 78
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    root.attrib |= {"width": str(width), "height": str(height), "fill": _INK}
    root.attrib |= {"viewBox": f"0 0 {width} {height}", "style": "font: 13px sans-serif"}

    def add(tag: str, words: str = "", **given: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in given.items()}
        ElementTree.SubElement(root, tag, named).text = printable(words) or None

    values = [v for s in ranking for v in (*s.scored, s.low, s.high) if v is not None]
    ticks = ticks_between(min(values), max(values)) if values else []

    def across(value: float) -> float:
        span = float(ticks[-1]) - float(ticks[0]) or 1
        return round(left + _SCALE * (value - float(ticks[0])) / span, 1)

    add("title", title)
    add("rect", width=width, height=height, fill="white")
    add("text", title, x=16, y=26, font_weight="bold")
    for tick in ticks:
        x = across(float(tick))
        add("line", x1=x, x2=x, y1=_TOP, y2=bottom, stroke="#dde1e6")
        add("text", f"{tick.normalize():f}", x=x, y=bottom + 18, text_anchor="middle")
    for n, (label, row) in enumerate(zip(labels, ranking, strict=True)):
        y, colour = _TOP + _ROW * n + 14, _BLUE if row.rank else _RED
        add("text", label, x=16, y=y + 4)
        if row.low is not None and row.high is not None:
            low, high = across(row.low), across(row.high)
            add("path", d=f"M{low} {y - 5}v10m0 -5H{high}m0 -5v10", stroke=colour, fill="none")
        for score in row.scored:
            add("circle", cx=across(score), cy=y + 11, r=2.5, fill=_GREY)
        if row.mean is not None:
            add("circle", cx=across(row.mean), cy=y, r=4.5, fill=colour)
        if lost := len(row.scores) - len(row.scored):
            words = f"no score in {lost} of {len(row.scores)}"
            add("text", words, x=left + _SCALE + 16, y=y + 4, fill=_RED)
    barred = any(row.low is not None for row in ranking)
    key = f"Bar: {method(ranking)}." if barred else "These runs give no interval."
    add("text", "Small dots: runs. Large dot: mean.", x=16, y=height - 32, fill=_GREY)
    add("text", key, x=16, y=height - 14, fill=_GREY)
    drawn: bytes = ElementTree.tostring(root, encoding="utf-8")
    return drawn
