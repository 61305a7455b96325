"""Takes the request out of what logs it: a Batch line, a recorded request, a span, or a gateway's record."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvoffload.errors import InputError
from kvoffload.warmup.apis import ROUTES, Api, api_of_route
from kvoffload.warmup.reading import langfuse, otel
from kvoffload.warmup.reading.dialects import Skip
from kvoffload.warmup.reading.fields import (
    ENVELOPES,
    Fields,
    NoRequest,
    decoded,
    field_name,
    fields_of,
    has_content,
    require_no_mark,
)
from kvoffload.warmup.reading.labels import SEEN_BY_SERVER

DYNAMO_SCHEMA = "dynamo.request.trace.v1"
_SERVER_RECORD = {"time", "url", "body"}  # as the recorder writes it, and the reader of vLLM's log
_LITELLM_PARAMETERS = ("model_parameters", "optional_params", "proxy_server_request")  # the last wins
_LITELLM_PROVIDERS = ("hosted_vllm/", "litellm_proxy/")
_LITELLM_CALLS: dict[str, Api] = {
    **dict.fromkeys(("completion", "acompletion"), "chat"),
    **dict.fromkeys(("text_completion", "atext_completion"), "completions"),
}
_LITELLM_TRANSLATED = ("anthropic_messages", "responses", "aresponses", "generate_content", "agenerate_content")
_LITELLM_LOSSES = {b"redacted-by-litellm": "redacted", b"litellm_truncated": "cut", b"truncated by litellm": "cut"}


class LoggedRequest(NamedTuple):
    fields: Fields  # of the request, and of the records around it
    routed: Api | None  # the API of its route, if the record tells that
    own: Collection[str]  # the names in the request itself, null ones included. The others are the log's


def request_in(record: object, parent: LoggedRequest | None = None) -> LoggedRequest:
    """Return the request within a record. One in a list of prompts inherits the fields of the record around that."""
    fields, own = fields_of(record), _names(record)
    routed: Api | None = None
    if parent:
        fields, routed, own = parent.fields | fields, parent.routed, dict.fromkeys(parent.own) | own
        if not isinstance(record, Mapping):
            return LoggedRequest(fields, routed, own)
    if (event := dynamo_event(fields)) is not None:
        request = _dynamo_request(event)
        return LoggedRequest(fields | request, "chat", request.keys())
    if (is_span := otel.is_span(fields, own)) or langfuse.is_observation(fields):
        request, routed = otel.span_request(fields) if is_span else langfuse.observed_request(fields)
        fields.pop("input", None)
        return LoggedRequest(fields | request, routed, request.keys())
    if own.keys() == _SERVER_RECORD:
        fields[SEEN_BY_SERVER] = True
    while not has_content(fields) and (name := _envelope(fields)):
        if name == "params":
            routed = "messages"
        elif isinstance(fields.get("url"), str):
            routed = _routed_api(fields.pop("url"))
        fields |= fields_of(body := decoded(fields.pop(name), name))
        own = _names(body)
    if isinstance(url := fields.get("url"), str) and url.startswith("/v1/"):  # a dataset's url is that of a web page
        routed = _routed_api(url) if "input" in fields else api_of_route(url)
    if _is_litellm(fields):
        fields, routed = _litellm_request(fields)
    return LoggedRequest(fields, routed, own)


def dynamo_event(fields: Fields) -> Fields | None:
    """Return the event of a line of Dynamo's request trace, which its file sink wraps and its other sinks do not."""
    event = fields["event"] if isinstance(fields.get("event"), dict) else fields
    return event if event.get("schema") == DYNAMO_SCHEMA else None


def _dynamo_request(event: Fields) -> Fields:
    if event.get("event_type") != "request_payload":
        raise NoRequest
    if not isinstance(payload := event.get("payload"), dict) or not isinstance(payload.get("request"), dict):
        raise InputError("Dynamo left the request out of this record, so its prompt is lost")
    return {"time": event.get("event_time_unix_ms"), **fields_of(payload["request"])}


def _names(record: object) -> dict[str, None]:
    if not isinstance(record, Mapping):
        return {}
    names = dict.fromkeys(map(field_name, map(str, record)))
    return names | _names(record["extra_body"]) if "extra_body" in record else names


def _envelope(fields: Fields) -> str | None:
    if "custom_id" in fields and "params" in fields:  # a line of Anthropic's Message Batches
        return "params"
    return next((name for name in ENVELOPES if name in fields), None)


def _routed_api(url: str) -> Api:
    if (api := api_of_route(url)) is None:
        raise Skip("other_route", f"its route is none of {', '.join(f'/{route}' for route in ROUTES.values())}")
    return api


def _is_litellm(fields: Fields) -> bool:
    if not fields.keys().isdisjoint(_LITELLM_PARAMETERS):
        return True
    call = fields.get("call_type")  # which a dataset of telephone calls has too
    return isinstance(call, str) and (call in _LITELLM_CALLS or call in _LITELLM_TRANSLATED or "spend" in fields)


def _litellm_request(record: Fields) -> tuple[Fields, Api | None]:
    """Return what LiteLLM sent on to the server, from its standard logging payload or a row of its spend logs."""
    call = str(record.get("call_type") or "")
    if call in _LITELLM_TRANSLATED:
        raise InputError(f"LiteLLM may rewrite a call of type {call}, so its log does not show what the server got")
    if call and call not in _LITELLM_CALLS:
        raise Skip("other_route", "it is a LiteLLM call that is neither a chat nor a text completion")
    parameters: Fields = {}
    for name in _LITELLM_PARAMETERS:
        if not isinstance(inner := decoded(record.get(name) or {}, name), dict):
            raise InputError(f"the {name} of this LiteLLM record is not an object, so its tools are unknown")
        parameters |= fields_of(inner["body"] if isinstance(inner.get("body"), dict) else inner)
    if "spend" in record and not parameters:
        raise InputError("this row of LiteLLM's spend logs lacks proxy_server_request, so its tools are unknown")
    fields = record | parameters
    if "text" in parameters and "text" not in record:  # an option of the answer's format
        del fields["text"]
    if not has_content(fields):
        raise InputError("it has the parameters of a LiteLLM record, but no messages")
    require_no_mark([fields.get(name) for name in ("messages", "prompt", "tools")], "LiteLLM", _LITELLM_LOSSES)
    if isinstance(model := record.get("model"), str):  # the server's name for it, where the client's is an alias
        fields["model"] = next((model.removeprefix(it) for it in _LITELLM_PROVIDERS if model.startswith(it)), model)
    if (api := _LITELLM_CALLS.get(call)) == "completions":
        logged = fields.pop("messages", None)
        is_wrapped = isinstance(logged, list) and all(isinstance(message, dict) for message in logged)
        fields.setdefault("prompt", [message.get("content") for message in logged] if is_wrapped else logged or "")
    return fields, api
