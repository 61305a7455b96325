"""Prompts to tokens with a Hugging Face tokenizer, for the engines that use one as it is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvoffload.errors import InputError
from kvoffload.warmup.apis import TITLES
from kvoffload.warmup.engines import as_input_error
from kvoffload.warmup.prompt import Encoded, Prompt


def local_encoder(model: str, chat_template: Path | None) -> Callable[[Prompt], Encoded]:
    with as_input_error():
        from transformers import AutoTokenizer
    with as_input_error("it is not in a folder or the local Hugging Face cache"):
        tokenizer = AutoTokenizer.from_pretrained(model, local_files_only=True, trust_remote_code=False)
    set_template(tokenizer, chat_template)
    return lambda prompt: Encoded(tokenize(tokenizer, prompt))


def tokenize(tokenizer: Any, prompt: Prompt) -> list[int]:
    options = prompt.options
    if prompt.token_ids is not None:
        return prompt.token_ids
    if prompt.dialect:
        raise InputError(f"only a server knows the tokens of {TITLES[prompt.api]}")
    if prompt.has_media:
        raise InputError("with this engine, the keys of an image depend on how the running program processes it")
    with as_input_error("it cannot be tokenized"):
        if prompt.messages is None:
            return list(tokenizer(prompt.text, add_special_tokens=options.get("add_special_tokens", True))["input_ids"])
        continues = bool(options.get("continue_final_message"))
        tokens = tokenizer.apply_chat_template(
            prompt.messages,
            add_generation_prompt=options.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            return_dict=False,
            **{name: options[name] for name in ("tools", "documents", "reasoning_effort") if name in options},
            **options.get("chat_template_kwargs", {}),
        )
    return list(tokens)


def set_template(tokenizer: Any, path: Path | None) -> None:
    if path:
        with as_input_error("--chat-template"):
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
