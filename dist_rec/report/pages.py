"""HTML from templates. Everything put into one is escaped, since ids and reviews are users' text."""

from functools import cache
from typing import Any


@cache
def _templates() -> Any:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("dist_rec.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.html").render(**values)
