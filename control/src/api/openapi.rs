//! The OpenAPI document, made from the policy table and the `.proto` files.

use prost_reflect::{FieldDescriptor, Kind};
use serde_json::{Map, Value, json};

use super::policy::{METHODS, Method};
use super::rest::descriptor;

pub(super) fn document() -> Value {
    let (mut paths, mut schemas) = (json!({}), Map::new());
    for method @ Method { needs, .. } in METHODS {
        let (Some((verb, path)), Some(method)) = (method.rest.split_once(' '), descriptor(method)) else { continue };
        let mut content =
            |message| json!({ "application/json": { "schema": schema(Kind::Message(message), &mut schemas) } });
        let error = json!({ "type": "object", "properties": { "code": { "type": "integer" }, "message": { "type": "string" } } });
        let mut operation = json!({
            "operationId": method.name(),
            "responses": {
                "200": { "description": "Done", "content": content(method.output()) },
                "default": { "description": "Refused or failed", "content": { "application/json": { "schema": error } } },
            },
        });
        if matches!(verb, "GET" | "DELETE") {
            let input = method.input();
            let simple = input.fields().filter(|field| !matches!(field.kind(), Kind::Message(_)));
            operation["parameters"] = simple
                .map(|it| json!({ "name": it.name(), "in": "query", "schema": field(&it, &mut schemas) }))
                .collect();
        } else {
            operation["requestBody"] = json!({ "content": content(method.input()) });
        }
        if !needs.is_for_users() {
            operation["security"] = json!([]);
        }
        paths[path][verb.to_lowercase()] = operation;
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Zarpa", "version": crate::VERSION },
        "security": [{ "bearer": [] }],
        "paths": paths,
        "components": { "securitySchemes": { "bearer": { "type": "http", "scheme": "bearer" } }, "schemas": schemas },
    })
}

fn field(field: &FieldDescriptor, schemas: &mut Map<String, Value>) -> Value {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            json!({ "type": "object", "additionalProperties": schema(entry.map_entry_value_field().kind(), schemas) })
        }
        kind if field.is_list() => json!({ "type": "array", "items": schema(kind, schemas) }),
        kind => schema(kind, schemas),
    }
}

/// A message is added to `schemas` and referred to.
fn schema(kind: Kind, schemas: &mut Map<String, Value>) -> Value {
    match kind {
        Kind::Message(message) => {
            if !schemas.contains_key(message.name()) {
                // Noted first, for a message that contains itself.
                schemas.insert(message.name().to_owned(), Value::Null);
                let properties: Map<_, _> =
                    message.fields().map(|it| (it.name().to_owned(), field(&it, schemas))).collect();
                schemas[message.name()] = json!({ "type": "object", "properties": properties });
            }
            json!({ "$ref": format!("#/components/schemas/{}", message.name()) })
        }
        Kind::Enum(choices) => {
            json!({ "type": "string", "enum": choices.values().map(|it| it.name().to_owned()).collect::<Value>() })
        }
        Kind::String => json!({ "type": "string" }),
        Kind::Bytes => json!({ "type": "string", "contentEncoding": "base64" }),
        Kind::Bool => json!({ "type": "boolean" }),
        Kind::Double | Kind::Float => json!({ "type": "number" }),
        _ => json!({ "type": "integer" }),
    }
}
