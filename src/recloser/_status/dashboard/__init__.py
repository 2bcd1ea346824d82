"""The page that a browser gets from the status route. It holds no data: its script asks for it."""

import base64
import functools
import hashlib
from collections.abc import Mapping
from importlib.resources import files

from ..._http.replies import Reply, reply

_SCRIPTS = ("words.js", "row.js", "incidents.js", "page.js")
_POLICY = (
    "default-src 'none'; style-src {style}; script-src {script}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)


def page(status: int, headers: Mapping[str, str]) -> Reply:
    body, policy = _assemble()
    guards = {"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"}
    return reply(status, "text/html; charset=utf-8", body, {**guards, **headers})


@functools.cache
def _assemble() -> tuple[bytes, str]:
    """The page with its style and script inlined, and a policy that allows those two alone."""
    html, sources = _read("page.html"), {}
    for tag, names in {"style": ("page.css",), "script": _SCRIPTS}.items():
        text = "\n".join(map(_read, names))
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        sources[tag] = f"'sha256-{digest}'"
    return html.encode(), _POLICY.format_map(sources)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
