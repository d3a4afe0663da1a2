"""Small OTLP exports. Times are seconds after `START`."""

from tests.cli.transcripts import START


def pairs(attributes):
    return [
        {"key": key, "value": {"intValue" if type(value) is int else "stringValue": str(value)}}
        for key, value in attributes.items()
    ]


def span(id, start, end, attributes, parent=""):
    start_ns, end_ns = ((int(START.timestamp()) + second) * 10**9 for second in (start, end))
    times = {"startTimeUnixNano": start_ns, "endTimeUnixNano": end_ns}
    ids = {"traceId": "ab", "spanId": id, "parentSpanId": parent}
    return {**ids, **times, "attributes": pairs(attributes)}


def chat_span(id, start, end, attributes=(), parent=""):
    usual = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "house",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
    }
    return span(id, start, end, usual | dict(attributes), parent)


def export(*spans, library="a"):
    return {"resourceSpans": [{"scopeSpans": [{"scope": {"name": library}, "spans": list(spans)}]}]}
