"""Holds a REST request to Google's own description of its API."""

import functools
import json
import re
from importlib import resources

JSON_TYPES = {"string": str, "integer": int, "number": (int, float), "boolean": bool}


@functools.cache
def document(api):
    folder = resources.files("googleapiclient") / "discovery_cache/documents"
    return json.loads((folder / f"{api}.json").read_text())


def methods(node):
    yield from node.get("methods", {}).values()
    for child in node.get("resources", {}).values():
        yield from methods(child)


def request_faults(api, verb, url, query, body):
    """Empty if Google describes such a request."""
    described = document(api)
    for method in methods(described):
        template = re.escape(described["baseUrl"] + method.get("flatPath", method["path"]))
        if method["httpMethod"] == verb and re.fullmatch(
            re.sub(r"\\{\w+\\}", "[^/]+", template), url
        ):
            unknown = query.keys() - method.get("parameters", {}).keys() - {"alt", "prettyPrint"}
            faults = [f"{method['id']} has no parameter {name}" for name in unknown]
            return faults + list(value_faults(api, method.get("request", {}), body, method["id"]))
    return [f"{api} has no {verb} {url}"]


def value_faults(api, schema, value, where):
    if "$ref" in schema:
        schema = document(api)["schemas"][schema["$ref"]]
    if value is None:
        return
    if isinstance(value, dict) and schema.get("type") == "object":
        for key, inner in value.items():
            if field := schema.get("properties", {}).get(key, schema.get("additionalProperties")):
                yield from value_faults(api, field, inner, f"{where}.{key}")
            elif inner != []:  # the provider sends some fields of its own, empty
                yield f"{where} has no field {key}"
    elif isinstance(value, list) and schema.get("type") == "array":
        for item in value:
            yield from value_faults(api, schema["items"], item, where)
    elif schema.get("format") == "int64":
        if not str(value).isdigit():
            yield f"{where} cannot be {value!r}"
    elif not isinstance(value, JSON_TYPES.get(schema.get("type"), ())) or (
        # The provider sends an empty string for an enum that is not set.
        value not in [*schema.get("enum", [value]), ""]
    ):
        yield f"{where} cannot be {value!r}"
