"""What OpenTelemetry, Langfuse and Dynamo record gives the request that was sent."""

import json
import time
from datetime import datetime, timedelta

import pytest

from kvoffload.warmup.prompt import Problem
from tests.warmup.bodies import SCHEMA
from tests.warmup.support import write_lines
from tests.warmup.test_dialects import logged
from tests.warmup.test_field_roles import ASKED, NOON, RULES, SYSTEM, USER, as_table, read

FUNCTION = {"name": "paid", "description": "Lists payments", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "paid", "arguments": '{"id": "Mai é"}'}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHAT = [
    SYSTEM,
    USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Nobody"},
]
PARTS = [
    {"role": "user", "parts": [{"type": "text", "content": ASKED}]},
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "paid", "arguments": {"id": "Mai é"}}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "Nobody"}]},
]
ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "ledger",
    "gen_ai.system_instructions": [{"type": "text", "content": RULES}],
    "gen_ai.input.messages": PARTS,
    "gen_ai.output.messages": [{"role": "assistant", "parts": [{"type": "text", "content": "Nobody did."}]}],
    "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
    "app.tenant": "acme",
}


def as_text(values):
    return {name: it if isinstance(it, str) else json.dumps(it) for name, it in values.items()}


def otlp(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": key, "value": otlp(it)} for key, it in value.items()]}}
    return {"arrayValue": {"values": list(map(otlp, value))}} if isinstance(value, list) else {"stringValue": value}


def span(attributes):
    return {"name": "chat", "kind": "SpanKind.CLIENT", "start_time": "2026-03-04T12:00:00Z", "attributes": attributes}


def batch(*attributes):
    common = {"spanId": "ab", "startTimeUnixNano": str(int(NOON) * 10**9)}
    spans = [common | {"attributes": otlp(it)["kvlistValue"]["values"]} for it in attributes]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def generation(given, **more):
    return {"traceId": "t", "type": "GENERATION", "model": "ledger", "input": given, "output": "Nobody did."} | more


def test_a_span_in_each_form_gives_the_chat_once(tmp_path):
    others = [{"db.system.name": "sqlite"}, ATTRIBUTES | {"gen_ai.operation.name": "invoke_agent"}]
    files = {
        "console.log": "\n".join(json.dumps(span(as_text(it)), indent=4) for it in (*others, ATTRIBUTES)),
        "otlp.json": json.dumps(batch(*others, ATTRIBUTES)),
        "otlp-text.jsonl": json.dumps(batch(as_text(ATTRIBUTES))),
        "flat.csv": as_table({"start_time": NOON, **as_text(ATTRIBUTES)}),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        (prompt,) = read(tmp_path / name, f"{'' if name == 'flat.csv' else 'attributes.'}app.tenant=cache_salt")
        assert prompt.body() == {"messages": CHAT, "tools": TOOLS}, name
        assert (prompt.model, prompt.sent_at, prompt.cache_salt) == ("ledger", NOON, "acme")


def test_spans_of_completions_images_and_embeddings():
    def one(operation, *parts):
        messages = [{"role": "user", "parts": list(parts)}]
        return read(span({"gen_ai.operation.name": operation, "gen_ai.input.messages": messages}))[0]

    assert one("text_completion", *PARTS[0]["parts"]).body() == {"prompt": ASKED}
    image = one("chat", {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "AAAA"})
    assert image.messages[0]["content"] == [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    assert one("embeddings").reason == "other_route"
    assert "type file" in one("chat", {"type": "file", "file_id": "f"}).cause


@pytest.mark.parametrize(
    "record",
    [
        generation({"messages": CHAT, "tools": TOOLS}, modelParameters={"temperature": 0}),
        generation(json.dumps(CHAT), model_parameters=json.dumps(as_text({"tools": TOOLS, "stop": ["The end"]}))),
        generation([*CHAT, {"role": "tool", "content": TOOLS[0]}]),
        generation([{"role": "system", "parts": [{"type": "text", "content": RULES}]}, *PARTS])
        | {"modelParameters": {"tools": TOOLS}},
    ],
)
def test_a_generation_gives_its_chat_and_other_observations_nothing(record, tmp_path, monkeypatch):
    record = record | {"model": None, "provided_model_name": "ledger", "start_time": "2026-03-04 12:00:00.000000"}
    (tmp_path / "export.csv").write_text(as_table(record))
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        found = read([{"data": [record | {"type": "SPAN"}, record], "meta": {"page": 1}}, tmp_path / "export.csv"])
    time.tzset()
    assert [(it.body(), it.model, it.sent_at) for it in found] == [
        ({"messages": CHAT, "tools": TOOLS}, "ledger", NOON)
    ] * 2


def test_a_format_option_of_a_generation_stays_an_option():
    parameters = {"instructions": RULES, "temperature": "1", "text": '{"format": {"type": "text"}}'}
    (prompt,) = read(generation([USER], modelParameters=parameters))
    assert prompt.body() == {"instructions": RULES, "input": [USER], "text": {"format": {"type": "text"}}}
    assert read(generation({"input": [USER], "tools": []}))[0].api == "responses"
    assert read(generation(ASKED), "input=user")[0].messages == [USER]
    assert read(generation([USER], metadata={"previous_response_id": "r"}))[0].reason == "server_state"


def payload(**more):
    event = {"schema": "dynamo.request.trace.v1", "event_type": "request_payload", "event_time_unix_ms": NOON * 1000}
    return {"timestamp": 7, "event": event | {"payload": more}}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (span({"gen_ai.operation.name": "chat"}), "capture of message content"),
        (span(as_text(ATTRIBUTES) | {"gen_ai.input.messages": json.dumps(PARTS)[:50]}), "is not JSON"),
        (span(ATTRIBUTES | {"gen_ai.input.messages": [{"role": "user", "parts": [ASKED]}]}), "role and parts"),
        ({"resourceSpans": [5]}, "OTLP"),
        (generation(None), "has no input"),
        (generation(ASKED), "--field input=user"),
        (generation({"messages": [USER], "passage": RULES}), "its passage would"),
        (generation({"question": ASKED}), "--field"),
        (generation("<truncated due to size exceeding limit>"), "Langfuse cut"),
        (generation([{"role": "user", "content": "@@@langfuseMedia:type=image/png|id=1@@@"}]), "media"),
        (payload(payload_complete=False), "Dynamo left the request out"),
    ],
)
def test_a_record_that_lacks_part_of_its_prompt_is_refused(record, cause):
    (problem,) = read(record)
    assert type(problem) is Problem and cause in problem.cause


def test_dynamos_payloads_are_requests():
    ended = {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": {"model": "ledger"}}
    (prompt,) = read([ended, payload(request={"model": "ledger", "messages": CHAT, "cache_salt": "acme"})])
    assert (prompt.messages, prompt.cache_salt, prompt.sent_at) == (CHAT, "acme", NOON)


def test_a_line_of_vllms_log_is_dated_within_the_last_year(tmp_path):
    then = (datetime.now() - timedelta(days=200)).replace(microsecond=0)
    line = logged('Request 1 JSON body: {"prompt": "Hi"}').replace("03-04 05:06:07", f"{then:%m-%d %H:%M:%S}")
    (prompt,) = read(write_lines(tmp_path / "vllm.log", [line]))
    assert (prompt.sent_at, prompt.salt_is_known) == (then.timestamp(), True)
