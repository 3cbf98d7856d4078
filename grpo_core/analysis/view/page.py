"""The page as one HTML file, with its styles, its scripts and the chart library inside it."""

import base64
import hashlib
from importlib import resources
from string import Template
from typing import Any

from pydantic_core import to_json

_SCRIPTS: tuple[str, ...] = (
    "elements",
    "route",
    "source",
    "charts",
    "group",
    "overview",
    "settings",
    "samples",
    "prompts",
)
_SCRIPTS += ("runs", "main")
_CHART_JS = "django/static/chartkick/Chart.bundle.js"


def page_html(report: dict[str, Any] | None = None) -> bytes:
    """With no `report` to hold, it asks its server. Its policy lets nothing else run, load or be fetched."""
    static = resources.files(__package__) / "static"
    library = (resources.files("chartkick") / _CHART_JS).read_text("utf-8")
    script = "\n".join((static / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    style = (static / "page.css").read_text("utf-8")
    policy = f"default-src 'none'; script-src {_hash(library)} {_hash(script)}; style-src {_hash(style)}; "
    policy += "base-uri 'none'; form-action 'none'; img-src data:" + (
        "" if report else "; connect-src 'self'"
    )
    page = Template((static / "page.html").read_text("utf-8")).substitute(
        policy=policy, style=style, report=embeddable(report).decode(), library=library, script=script
    )
    return page.encode()


def embeddable(value: Any) -> bytes:
    """JSON that cannot close the script element that holds it."""
    return to_json(value, inf_nan_mode="null").replace(b"<", rb"\u003c")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
