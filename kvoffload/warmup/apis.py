"""The routes of a server that take a prompt, and what their request bodies call things."""

from typing import Any, Literal

Api = Literal["completions", "chat", "messages", "responses"]
"""OpenAI's Completions, Chat Completions and Responses, and Anthropic's Messages."""
Dialect = Literal["messages", "responses"]
"""The APIs whose bodies a server translates before it renders them."""
Message = dict[str, Any]

ROUTES: dict[Api, str] = {  # the first whose end fits is a URL's
    "chat": "v1/chat/completions",
    "completions": "v1/completions",
    "messages": "v1/messages",
    "responses": "v1/responses",
}
TITLES: dict[Api, str] = {
    "chat": "an OpenAI chat",
    "completions": "an OpenAI completion",
    "messages": "an Anthropic Messages body",
    "responses": "an OpenAI Responses body",
}
# The role under which a prompt's first message holds the `system` of Messages, or the `instructions` of Responses.
PREAMBLE = "preamble"
TEXT_PARTS = ("text", "input_text", "output_text")

_BILLING_BLOCK = "x-anthropic-billing-header"


def api_of_route(url: str) -> Api | None:
    path = "/" + url.partition("?")[0].strip().rstrip("/")
    return next((api for api, route in ROUTES.items() if path.endswith(route.removeprefix("v1"))), None)


def one_token(api: Api) -> dict[str, Any]:
    """Return the fields that make a request as cheap as it can be, and leave nothing behind."""
    return {"max_output_tokens": 1, "store": False} if api == "responses" else {"max_tokens": 1}


def is_billing_block(part: dict[str, Any]) -> bool:
    """Whether a part is the block, new in each request, with which some clients begin `system`. vLLM drops it."""
    return str(part.get("text")).startswith(_BILLING_BLOCK)
