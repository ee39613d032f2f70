"""What all pages share: one offline file, in which nothing runs but our own scripts."""

import base64
import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from gpulab.analysis.subjects import Link, line_link, subject
from gpulab.report import links, wording
from gpulab.units import format_bytes, format_flops, format_share, format_time

UNKNOWN = "\N{EN DASH}"
FORMATS: dict[str, Any] = {
    "time": format_time,
    "bytes": format_bytes,
    "flops": format_flops,
    "share": format_share,
    "percent": lambda percent: format_share(percent / 100),
    "count": "{:,.0f}".format,
    "number": lambda value: f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}",
}


def render_page(
    template: str,
    scripts: Sequence[str] = (),
    styles: Sequence[str] = (),
    data: Mapping[str, Any] | None = None,
    **values: Any,
) -> str:
    """Fill a template that extends base.html. Its scripts find `data` under that name."""
    script = _joined("scripts", ["common.js", "links.js", "tables.js", *scripts])
    style = _joined("templates", ["base.css", *styles])
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "style-src-attr 'unsafe-inline'; base-uri 'none'; form-action 'none'"
    )
    # With no "<" in it, no name can end the element that holds it.
    as_json = json.dumps(data or {}, ensure_ascii=False, separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    parts = {"script": script, "style": style, "policy": policy, "data": as_json}
    document = {name: Markup(text) for name, text in parts.items()}
    return _templates().get_template(template).render(document=document, **values)


def render_part(template: str, **values: Any) -> str:
    """Fill a template that becomes a part of somebody else's page."""
    return _templates().get_template(template).render(**values)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gpulab.report"),
        bytecode_cache=_compiled_templates(),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        unit: lambda value, unit=unit: _formatted(value, unit) for unit in FORMATS
    }
    templates.filters |= {"formatted": _formatted, "prose": _prose}
    functions: list[Any] = [subject, line_link, links.kernel_subjects]
    functions += [wording.per, wording.on_gpu, wording.on_cpu]
    templates.globals |= {function.__name__: function for function in functions}
    return templates


class _Compiled(jinja2.FileSystemBytecodeCache):
    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(OSError):
            super().dump_bytecode(bucket)


def _compiled_templates() -> jinja2.BytecodeCache | None:
    """Return a private cache of compiled templates: compiling is most of a small page's time."""
    try:
        return _Compiled()
    except (OSError, RuntimeError):
        return None


def _formatted(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else str(FORMATS[unit](value))


def _prose(text: str, mentions: Sequence[Link] = ()) -> Markup:
    """Escape text, and mark what is in `backticks` as code, which links to what it names."""

    def code(name: str) -> Markup:
        if named := links.mentioned(name, mentions):
            return Markup('<code><a href="#{0}" data-subject="{0}">{1}</a></code>').format(
                named, name
            )
        return Markup("<code>{}</code>").format(name)

    parts = re.split(r"`([^`]+)`", text)
    return Markup().join(code(part) if n % 2 else escape(part) for n, part in enumerate(parts))


def _joined(folder: str, names: Sequence[str]) -> str:
    files = resources.files("gpulab.report") / folder
    return "\n".join((files / name).read_text(encoding="utf-8") for name in names)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
