"""The API reference at `/docs`, written out from the OpenAPI document.

The usual viewers load their scripts from another site. This one is plain HTML with the page's stylesheet,
so it needs no script, and every piece of text in it is escaped.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from itertools import cycle
from typing import Any

Node = Mapping[str, Any]

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>API reference · rpki-supervisor</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="page/page.css">
<header><h1>API reference</h1>
<nav aria-label="Pages"><a href="./">Status page</a><a href="openapi.json">openapi.json</a></nav></header>
"""


def reference_html(document: Node) -> str:
    by_tag = defaultdict[str, list[tuple[str, Node]]](list)
    errors: dict[str, Node] = {}
    for path, methods in document["paths"].items():
        for method, request in methods.items():
            by_tag[request.get("tags", ["other"])[0]].append((f"{method.upper()} {path}", request))
            errors |= {code: reply for code, reply in request["responses"].items() if code[0] in "45"}
    contents = [
        _card(tag.capitalize(), _table(("Request", "Answer"), map(_contents_row, requests)))
        for tag, requests in by_tag.items()
    ]
    failures = ((code, _reply(reply) + _prose(reply["description"])) for code, reply in errors.items())
    cards = [
        _card("About", _prose(f"{document['info']['summary']} Times are Unix seconds.")),
        *contents,
        _card("Errors", _table(("Status", "Meaning"), failures)),
        *(_request(*request) for requests in by_tag.values() for request in requests),
        *(_schema(*schema) for schema in sorted(document["components"]["schemas"].items())),
    ]
    return f'{_HEAD}<main class="reference">\n{"".join(cards)}</main>\n</html>\n'


def _contents_row(item: tuple[str, Node]) -> tuple[str, str]:
    title, request = item
    link = f'<a href="#{escape(request["operationId"])}"><code>{escape(title)}</code></a>'
    return link, _inline(request.get("description", "").partition("\n\n")[0])


def _request(title: str, request: Node) -> str:
    parts = [_prose(request.get("description", ""))]
    if parameters := request.get("parameters"):
        rows = (_field(p["name"], {**p["schema"], **p}, p.get("required", False)) for p in parameters)
        parts.append(_table(("Parameter", "Type", "Meaning"), rows))
    if body := request.get("requestBody"):
        parts.append(f"<p><b>Body:</b> {_reply(body)}</p>")
    parts.append(f"<p><b>Reply:</b> {_reply(request['responses']['200'])}</p>")
    return _card(title, "".join(parts), request["operationId"])


def _reply(reply: Node) -> str:
    kinds = reply.get("content", {}).items()
    return " or ".join(
        f"{_type(form['schema'])} as {escape(kind)}" if form.get("schema") else escape(kind)
        for kind, form in kinds
    )


def _schema(name: str, schema: Node) -> str:
    required = schema.get("required", ())
    rows = [_field(key, member, key in required) for key, member in schema.get("properties", {}).items()]
    shape = _table(("Member", "Type", "Meaning"), rows) if rows else f"<p>{_type(schema)}</p>"
    return _card(name, _prose(schema.get("description", "")) + shape, f"schema-{name}")


def _field(name: str, schema: Node, required: bool) -> tuple[str, str, str]:
    notes = [schema.get("description", ""), "" if required else "Optional."]
    for key, label in ("default", "Default"), ("minimum", "At least"), ("maximum", "At most"):
        if schema.get(key) not in (None, [], {}):
            notes.append(f"{label}: `{schema[key]}`.")
    notes += [f"Example: `{example}`." for example in schema.get("examples", ())]
    return f"<code>{escape(name)}</code>", _type(schema), _inline(" ".join(notes))


def _type(schema: Node) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#schema-{name}">{name}</a>'
    if "enum" in schema:
        return " or ".join(f"<code>{escape(str(value))}</code>" for value in schema["enum"])
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    for key, noun in ("items", "list"), ("additionalProperties", "map"):
        if isinstance(inner := schema.get(key), Mapping):
            return f"{noun} of ({_type(inner)})" if "anyOf" in inner else f"{noun} of {_type(inner)}"
    return escape(str(schema.get("type", "anything")))


def _card(title: str, body: str, id: str | None = None) -> str:
    anchor = "" if id is None else f' id="{escape(id)}"'
    return f'<div class="card"{anchor}><div class="head"><h2>{escape(title)}</h2></div>{body}</div>\n'


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = "".join(f'<th scope="col">{heading}</th>' for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _prose(text: str) -> str:
    return "".join(f"<p>{_inline(paragraph)}</p>" for paragraph in text.split("\n\n") if paragraph)


def _inline(text: str) -> str:
    """Escape a docstring's text, and set what stands between backticks as code."""
    forms: Iterator[str] = cycle(["{}", "<code>{}</code>"])
    return "".join(next(forms).format(escape(part)) for part in text.split("`"))
