"""Makes a request's `"kvoffload": "off"` hold in a beam search, whose steps vLLM sends without `kv_transfer_params`."""

import copy
import functools
from typing import Any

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
    from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    search = BeamSearchOnlineMixin.beam_search
    if hasattr(search, _NOTE):
        return

    @functools.wraps(search)
    def search_in_mode(server: Any, prompt: Any, request_id: str, params: Any, *args: Any, **kwargs: Any) -> Any:
        if parameters := getattr(params, _NOTE, None):
            server = copy.copy(server)
            server.engine_client = _Client(server.engine_client, parameters)
        return search(server, prompt, request_id, params, *args, **kwargs)

    setattr(search_in_mode, _NOTE, True)
    BeamSearchOnlineMixin.beam_search = search_in_mode
    for kind in (ChatCompletionRequest, CompletionRequest):
        kind.to_beam_search_params = _noting_mode(kind.to_beam_search_params)


def _noting_mode(convert: Any) -> Any:
    @functools.wraps(convert)
    def convert_and_note(request: Any, *args: Any, **kwargs: Any) -> Any:
        params, given = convert(request, *args, **kwargs), request.kv_transfer_params or {}
        if "kvoffload" in given:  # the rest are other connectors', and mean one request each
            setattr(params, _NOTE, {"kvoffload": given["kvoffload"]})
        return params

    return convert_and_note
