"""One HTML file that runs nothing and loads nothing."""

import base64
import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import jinja2
from markupsafe import Markup

from heldout import scores
from heldout.audit import History
from heldout.reasons import explain
from heldout.verdict.clocks import utc
from heldout.verdict.result import Verdict

START = b"<!DOCTYPE html><!-- heldout report -->"


@dataclass(frozen=True)
class Source:
    """What was checked, and against which trust file."""

    name: str
    digest: str
    trust: str


def render(found: Verdict | History, source: Source) -> bytes:
    """The report of one verdict or audit."""
    kind = "bundle" if isinstance(found, Verdict) else "history"
    return filled(
        kind if found.verified else "unverified",
        found=found,
        lacks_only_keys=isinstance(found, Verdict) and found.lacks_only_keys,
        source=source,
        command="verify" if kind == "bundle" else "audit",
        version=version("heldout"),
    )


def filled(template: str, **values: object) -> bytes:
    """One of the templates as a whole page, in which users' text stays text."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("heldout.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        utc=utc, in_words=scores.in_words, one_line=scores.one_line, explain=explain
    )
    style = templates.get_template("style.css").render()
    page = templates.get_template(f"{template}.html").render(
        **values,
        style=Markup(style),
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
    )
    return START + b"\n" + page.encode()


def _shown(value: Any) -> Any:
    """Escaping leaves the characters that reorder text, so those are taken out here."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return "".join(c if c.isprintable() else " " for c in value)
    if isinstance(value, float):
        return f"{value:.15g}"
    return "-" if value is None else value
