"""Renders the HTML of the live page, the report and the plots of `suggest-k`.

The browser draws the plots with the script that the plotly package bundles. A worker never imports
plotly: it serves that script and a few kilobytes of JSON.
"""

import base64
import functools
import hashlib
from collections.abc import Mapping
from importlib import metadata
from importlib.resources import read_text
from pathlib import Path

import msgspec

lazy from streamkm.model.k_selection import Suggestion
lazy from streamkm.sinks.output_file import PRIVATE_MODE

# Each page is the .html file of its name, with these styles and scripts concatenated in order.
_STYLES = {"k_selection": ("page",), "segments": ("page", "views")}
_SCRIPTS = {
    "k_selection": ("common", "k_selection"),
    "segments": (
        *("common", "dom", "format", "resources", "components", "charts"),
        *("map", "feature_table", "flow_diagram"),
        *("overview", "segment_view", "entity_view", "incident_view", "app"),
    ),
}


def get_plotly_path() -> Path:
    """Return the path of plotly.js in the installed plotly package, without importing it."""
    distribution = metadata.distribution("plotly")
    return Path(str(distribution.locate_file("plotly/package_data/plotly.min.js")))


def render_live_page() -> str:
    """Return the live page, which loads `plotly.js` and polls `page.json` by relative URLs."""
    return _render_document("segments", head='<script src="plotly.js"></script>')


def build_live_policy() -> str:
    """Return the Content-Security-Policy header of the live page."""
    policy = _build_policy("'self'", _hash_script(_read_script("segments")))
    # Another site must not frame the page, where it could trick a visitor into clicking a button.
    return f"{policy}; connect-src 'self'; form-action 'none'; frame-ancestors 'self'"


def render_report(resources: Mapping[str, object]) -> str:
    """Return the page as a standalone HTML document, with its JSON `resources` by relative URL."""
    return _render_standalone("segments", msgspec.json.encode(resources))


def render_k_selection(suggestion: Suggestion) -> str:
    """Return the plots of the candidates in `suggestion` as a standalone HTML document."""
    return _render_standalone("k_selection", msgspec.json.encode(suggestion))


def write_private_html(path: Path, html: str) -> None:
    """Write a document with ids or event values. Only the owner can read it, even if it existed."""
    path.touch(PRIVATE_MODE)
    path.chmod(PRIVATE_MODE)
    path.write_text(html, encoding="utf-8")


def _render_standalone(page_name: str, json_data: bytes) -> str:
    plotly_script = get_plotly_path().read_text(encoding="utf-8")
    policy = _build_policy(_hash_script(plotly_script), _hash_script(_read_script(page_name)))
    escaped_json = json_data.decode().replace("<", "\\u003c")  # No string can close the element.
    head = (
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f'<script id="data" type="application/json">{escaped_json}</script>\n'
        f"<script>{plotly_script}</script>"
    )
    return _render_document(page_name, head)


def _render_document(page_name: str, head: str) -> str:
    """Combine the assets of `page_name` with the extra `head` elements."""
    style = "".join(_read_asset(f"{name}.css") for name in _STYLES[page_name])
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<title>streamkm</title>\n<link rel="icon" href="data:,">\n'
        f"<style>{style}</style>\n{head}\n</head>\n"
        f"<body>\n{_read_asset(f'{page_name}.html')}"
        f"<script>{_read_script(page_name)}</script>\n</body>\n</html>\n"
    )


def _build_policy(*script_sources: str) -> str:
    sources = " ".join(script_sources)
    return f"default-src 'none'; script-src {sources}; style-src 'unsafe-inline'; img-src data:"


def _hash_script(script: str) -> str:
    """Return the Content-Security-Policy source expression that allows the inline `script`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _read_script(page_name: str) -> str:
    return "".join(_read_asset(f"{name}.js") for name in _SCRIPTS[page_name])


@functools.cache
def _read_asset(file_name: str) -> str:
    return read_text("streamkm.server", "assets", file_name, encoding="utf-8")
