"""Holds the manifest's JSON Schema against the product. Its arguments: the schema, zctl, and valid manifests."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from jsonschema import Draft7Validator, SchemaError
from jsonschema.exceptions import best_match

# So unlike any key that the product lists the valid ones, and suggests none.
BOGUS = "zzzz"
LISTING = f"unknown key `{BOGUS}`: the keys here are "
ANY_NAME = "NAME"


def walk(root, node, place=()):
    """Each form that a value may take, with its place. A lone value is a list of one, so items have the list's place."""
    if "$ref" in node:
        node = root["definitions"][node["$ref"].removeprefix("#/definitions/")]
    yield place, node
    for form in node.get("allOf", []) + node.get("anyOf", []) + node.get("oneOf", []):
        yield from walk(root, form, place)
    if "items" in node:
        yield from walk(root, node["items"], place)
    for key, value in node.get("properties", {}).items():
        yield from walk(root, value, (*place, key))
    if isinstance(node.get("additionalProperties"), dict):
        yield from walk(root, node["additionalProperties"], (*place, ANY_NAME))


def probe(zctl, entries):
    """The keys that the product lists, by place, for one manifest with a bogus key under each (place, header, keys)."""
    text = "".join(f"{header}\n{'.'.join((*keys, BOGUS))} = 0\n" for _, header, keys in entries)
    check = subprocess.run(
        [zctl, "check", "--json", "-f", "-"], input=text, capture_output=True, text=True, check=False
    )
    if not check.stdout:
        sys.exit(f"zctl check gave no verdict: {check.stderr}")
    return {
        entries[error["line"] // 2 - 1][0]: set(error["message"].removeprefix(LISTING).split(", "))
        for error in json.loads(check.stdout)["errors"]
        if error["message"].startswith(LISTING)
    }


def product_tables(zctl, places):
    """The places where the product takes a table with fixed keys, and those keys."""
    tables, together = {}, []
    for index, place in enumerate(places):
        if place[:1] in [("routes",), ("ports",)]:
            together.append((place, f"[[{place[0]}]]", place[1:]))
        elif place[1:2] == (ANY_NAME,):
            together.append((place, f"[{place[0]}.n{index}]", place[2:]))
        else:
            tables |= probe(zctl, [(place, "", place)])
    return tables | probe(zctl, together)


def disagreements(schema, zctl):
    forms = list(walk(schema, schema))
    product = product_tables(zctl, sorted({place for place, _ in forms}))
    closed = [(place, set(node["properties"])) for place, node in forms if node.get("additionalProperties") is False]
    for place in product.keys() - dict(closed).keys():
        yield place, f"the schema has no closed table for the product's keys, {', '.join(sorted(product[place]))}"
    for place, keys in closed:
        known = product.get(place, set())
        yield from ((place, f"the schema lacks the key `{key}`") for key in known - keys)
        yield from ((place, f"the product has no key `{key}`") for key in keys - known)


def main(schema_file, zctl, *manifests):
    schema = json.loads(Path(schema_file).read_bytes())
    try:
        Draft7Validator.check_schema(schema)
    except SchemaError as error:
        sys.exit(f"{schema_file} is not a draft-07 schema: {error.json_path}: {error.message}")
    faults = sorted({f"{'.'.join(place) or 'the top level'}: {fault}" for place, fault in disagreements(schema, zctl)})
    for manifest in manifests:
        for error in Draft7Validator(schema).iter_errors(tomllib.loads(Path(manifest).read_text("utf-8-sig"))):
            cause = best_match([error])
            faults.append(f"{manifest}: {cause.json_path}: {cause.message}")
    if faults:
        sys.exit("\n".join(faults))


main(*sys.argv[1:])
