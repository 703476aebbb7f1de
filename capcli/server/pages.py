"""The interactive page and the API reference page. Neither loads external resources."""

from importlib.resources import files
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader
from starlette.responses import HTMLResponse

from capcli.report.overlay import hash_script, read_overlay_script
from capcli.server.models import ServedModels

_TEMPLATES = Environment(
    loader=ChoiceLoader([PackageLoader("capcli.server"), PackageLoader("capcli.report")]),
    autoescape=True,
)
_SCRIPT = read_overlay_script() + files("capcli.server").joinpath("templates/page.js").read_text(
    "utf-8"
)
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; connect-src 'self'; "
    f"script-src 'sha256-{hash_script(_SCRIPT)}'; frame-ancestors 'none'; form-action 'none'"
)


def render_main_page(served: ServedModels, needs_token: bool) -> HTMLResponse:
    models = {"caption": served.captioner, "ask": served.answerer}
    attention_by_route = {
        route: model.predictor.has_attention for route, model in models.items() if model
    }
    return _render_page(
        "page.html", attention_by_route=attention_by_route, needs_token=needs_token, script=_SCRIPT
    )


def render_docs_page(schema: dict[str, Any]) -> HTMLResponse:
    return _render_page("docs.html", paths=schema["paths"])


def _render_page(template: str, **values: Any) -> HTMLResponse:
    text = _TEMPLATES.get_template(template).render(**values)
    return HTMLResponse(text, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})
