"""Tokens and media digests from vLLM's own front end, which needs neither the weights nor a GPU."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

from kvoffload.errors import InputError
from kvoffload.keys import Media, Namespace
from kvoffload.warmup.apis import TITLES, one_token
from kvoffload.warmup.engines import as_input_error
from kvoffload.warmup.prompt import Encoded, Prompt
from kvoffload_vllm.identity.adapters import digest_on_disk
from kvoffload_vllm.identity.media import MediaDigests


def adapter_digest(path: str) -> str:
    return digest_on_disk(path, fused_experts=False, memo_dir=None)


def require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise InputError("vLLM is not installed in this environment")


def encoder(model: str, arguments: Sequence[str], namespace: Namespace) -> Callable[[Prompt], Encoded]:
    require_vllm()
    # A namespace's label may be any served name, which must not be looked up on the hub.
    if (folder := model if os.path.exists(model) else _in_hub_cache(model)) is None:
        raise InputError("it is neither a folder nor a model in the local Hugging Face cache")
    with _quietly(), as_input_error():
        return _FrontEnd(folder, arguments, namespace).encode


class _FrontEnd:
    def __init__(self, model: str, arguments: Sequence[str], namespace: Namespace) -> None:
        from vllm import platforms

        if platforms.current_platform.is_unspecified():  # a GPU build on a machine without one
            from vllm.platforms.cpu import CpuPlatform

            platforms.current_platform = CpuPlatform()
        from vllm import AsyncEngineArgs
        from vllm.config import VllmConfig
        from vllm.entrypoints.launchers.render.app_state import init_render_app_state

        flags = _parse_flags(model, arguments, namespace)
        flags.trust_request_mm_kwargs = True  # a server has accepted these requests, and their options decide the keys
        engine = AsyncEngineArgs.from_cli_args(flags)
        model_config = engine.create_model_config()
        model_config.quantization = None  # or it is checked against this machine's hardware
        # The platform's hook prepares for running the model, and refuses a machine that could not.
        with mock.patch.object(type(platforms.current_platform), "check_and_update_config"):
            config = VllmConfig(model_config=model_config)
        state, self._model = SimpleNamespace(), (flags.served_model_name or [model])[0]
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(init_render_app_state(config, state, flags))
        self._renderer, self._routes = state.online_renderer, state.serving_render
        # A request with tools was accepted by a server with a tool parser, which only reads the model's output.
        self._renderer.enable_auto_tools = True

    def encode(self, prompt: Prompt) -> Encoded:
        with _quietly(), as_input_error():
            body = prompt.body() | one_token(prompt.api)
            if prompt.dialect:
                return Encoded(self._loop.run_until_complete(self._tokens_in_dialect(prompt, body)))
            rendered = self._loop.run_until_complete(self._render(body))
            if hasattr(rendered, "error"):
                raise InputError(rendered.error.message)
            (engine_input,) = rendered[1] if isinstance(rendered, tuple) else rendered
            return Encoded(list(engine_input["prompt_token_ids"]), tuple(_media(engine_input)))

    async def _tokens_in_dialect(self, prompt: Prompt, body: dict[str, Any]) -> list[int]:
        """By the code behind the /render routes, which gives no pixels to take a digest of."""
        from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
        from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

        render = getattr(self._routes, f"render_{prompt.api}_request", None)
        if prompt.has_media or render is None:
            lack = "its images" if render else "this release of vLLM"
            raise InputError(f"{TITLES[prompt.api]} cannot be keyed with {lack}: give it as an OpenAI chat")
        if self._renderer.parser is None and body.get("tool_choice") not in (None, "none", {"type": "none"}):
            del body["tool_choice"]
        request = AnthropicMessagesRequest if prompt.api == "messages" else ResponsesRequest
        rendered = await render(request(model=self._model, **body))
        if hasattr(rendered, "error"):
            raise InputError(rendered.error.message)
        return list(rendered.token_ids)

    async def _render(self, body: dict[str, Any]) -> Any:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        if "messages" not in body:
            return await self._renderer.render_completion(CompletionRequest(**body))
        request = ChatCompletionRequest(**body)
        if self._renderer.parser is None and request.tool_choice not in (None, "none"):
            request.tool_choice = "auto"
        return await self._renderer.render_chat(request)


def _parse_flags(model: str, arguments: Sequence[str], namespace: Namespace) -> Any:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise InputError(message)

    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    # Pixels are processed with the engine's settings and cast to its dtype before they are hashed.
    config = namespace.traits.get("model") or {}
    parser.set_defaults(
        dtype=config.get("dtype", "auto").removeprefix("torch."),
        mm_processor_kwargs=(config.get("multimodal_config") or {}).get("mm_processor_kwargs"),
    )
    flags = parser.parse_args(list(arguments))
    flags.model, flags.mm_processor_cache_gb = model, 0  # a cached item would come without its data
    return flags


def _media(engine_input: Any) -> Iterator[Media]:
    """Yield the digest and place of each image or other item, by the code that the scheduler uses."""
    for modality, positions in engine_input.get("mm_placeholders", {}).items():
        for position, data in zip(positions, engine_input["mm_kwargs"][modality], strict=True):
            ledger = MediaDigests(_at_once, encodes_here=True)
            feature = SimpleNamespace(identifier="", data=data, modality=modality, mm_position=position)
            ledger.note(feature)
            if not isinstance(content := ledger.content(feature), str):
                raise InputError(f"its {modality} is never cached: {content.cause if content else 'it has no digest'}")
            yield Media(content, position.offset, max(1, position.length))


def _at_once(digest: Callable[[], str], nbytes: int) -> Future[str]:
    future: Future[str] = Future()
    future.set_result(digest())
    return future


def _in_hub_cache(model: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        for name in ("config.json", "params.json"):
            if isinstance(path := try_to_load_from_cache(model, name), str):
                return os.path.dirname(path)
    return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep vLLM's log off standard output, which holds the command's results."""
    silenced = logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(silenced)
