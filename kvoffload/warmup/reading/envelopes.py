"""Takes the request out of what logs it: a Batch line, a recorded request, or a record of LiteLLM's."""

import msgspec

from kvoffload.errors import InputError
from kvoffload.warmup.apis import ROUTES, Api, api_of_route
from kvoffload.warmup.reading.dialects import Skip
from kvoffload.warmup.reading.fields import ENVELOPES, Fields, decoded, fields_of, has_content

_LITELLM_PARAMETERS = ("model_parameters", "optional_params", "proxy_server_request")  # the last wins
_LITELLM_PROVIDERS = ("hosted_vllm/", "litellm_proxy/")
_LITELLM_CALLS: dict[str, Api] = {
    **dict.fromkeys(("completion", "acompletion"), "chat"),
    **dict.fromkeys(("text_completion", "atext_completion"), "completions"),
}
_LITELLM_TRANSLATED = ("anthropic_messages", "responses", "aresponses", "generate_content", "agenerate_content")
_LITELLM_LOSSES = {b"redacted-by-litellm": "redacted", b"litellm_truncated": "cut", b"truncated by litellm": "cut"}


def request_in(record: object) -> tuple[Fields, Api | None]:
    """Return the fields of the request within a record, and the API of its route if the record tells that."""
    fields = fields_of(record)
    routed: Api | None = None
    while not has_content(fields) and (name := _envelope(fields)):
        if name == "params":
            routed = "messages"
        elif isinstance(fields.get("url"), str):
            routed = _routed_api(fields.pop("url"))
        fields |= fields_of(decoded(fields.pop(name), name))
    if isinstance(url := fields.get("url"), str) and url.startswith("/v1/"):  # a dataset's url is that of a web page
        routed = _routed_api(url) if "input" in fields else api_of_route(url)
    return _litellm_request(fields) if _is_litellm(fields) else (fields, routed)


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
    if not has_content(fields):
        raise InputError("it has the parameters of a LiteLLM record, but no messages")
    written = msgspec.json.encode([fields.get(name) for name in ("messages", "prompt", "tools")], enc_hook=str)
    if loss := next((loss for mark, loss in _LITELLM_LOSSES.items() if mark in written), None):
        raise InputError(f"LiteLLM {loss} this record, so its prompt is lost")
    if isinstance(model := record.get("model"), str):  # the server's name for it, where the client's is an alias
        fields["model"] = next((model.removeprefix(it) for it in _LITELLM_PROVIDERS if model.startswith(it)), model)
    if (api := _LITELLM_CALLS.get(call)) == "completions":
        logged = fields.pop("messages", None)
        is_wrapped = isinstance(logged, list) and all(isinstance(message, dict) for message in logged)
        fields.setdefault("prompt", [message.get("content") for message in logged] if is_wrapped else logged or "")
    return fields, api
