"""Prints the spans in the body of an OTLP export, as OpenTelemetry's own messages read it."""

import json
import sys
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(owner):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in owner.attributes}


request = ExportTraceServiceRequest.FromString(Path(sys.argv[1]).read_bytes())
spans = [
    {
        "trace": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parent": span.parent_span_id.hex(),
        "name": span.name,
        "kind": span.SpanKind.Name(span.kind),
        "status": span.status.StatusCode.Name(span.status.code),
        "took_ns": span.end_time_unix_nano - span.start_time_unix_nano,
        **attributes(resource.resource),
        **attributes(span),
    }
    for resource in request.resource_spans
    for scope in resource.scope_spans
    for span in scope.spans
]
print(json.dumps(spans))
