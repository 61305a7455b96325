"""Makes a request's `"kvoffload": "off"` hold in a beam search, whose steps vLLM sends without `kv_transfer_params`."""

import copy
from typing import Any

from kvoffload_vllm import hooks
from kvoffload_vllm.hooks import Around

_NOTE = "kvoffload_parameters"


class _Client:
    """The server's client of its engine, with these parameters added to each request."""

    def __init__(self, client: Any, parameters: dict[str, Any]) -> None:
        self._client, self._parameters = client, parameters

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def generate(self, prompt: Any, sampling: Any, *args: Any, **kwargs: Any) -> Any:
        sampling.extra_args = {**(sampling.extra_args or {}), "kv_transfer_params": dict(self._parameters)}
        return self._client.generate(prompt, sampling, *args, **kwargs)


def pass_mode_to_beams() -> None:
    """Call it in the API server's process."""
    hooks.wrap("BeamSearchOnlineMixin.beam_search", _search_in_mode)
    hooks.wrap("ChatCompletionRequest.to_beam_search_params", _convert_and_note)
    hooks.wrap("CompletionRequest.to_beam_search_params", _convert_and_note)


def _search_in_mode(search: Around, server: Any, *args: Any, **kwargs: Any) -> Any:
    if parameters := next((getattr(it, _NOTE) for it in (*args, *kwargs.values()) if hasattr(it, _NOTE)), None):
        server = copy.copy(server)
        server.engine_client = _Client(server.engine_client, parameters)
    return search(server, *args, **kwargs)


def _convert_and_note(convert: Around, request: Any, *args: Any, **kwargs: Any) -> Any:
    params, given = convert(request, *args, **kwargs), request.kv_transfer_params or {}
    if "kvoffload" in given:  # the rest are other connectors', and mean one request each
        setattr(params, _NOTE, {"kvoffload": given["kvoffload"]})
    return params
