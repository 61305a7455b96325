"""`kvoffload demo`. The transformers connector does the work."""

import contextlib
import sys
import tempfile
from collections.abc import Mapping
from enum import StrEnum
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

import typer

from kvoffload.cli.common import EXIT_FAILED, JsonOption, plain, print_error, print_json, print_table, store_path
from kvoffload.errors import InputError, KVOffloadError

_RUNS = {"first": "first process", "restart": "new process", "salted": "new process, salted"}


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def demo(
    model: Annotated[
        str, typer.Option(help="A model's folder or Hugging Face id.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: Annotated[str | None, typer.Option(help="Your own prompt; by default a long sample.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A text file with your own prompt.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 24,
    dtype: Annotated[Dtype, typer.Option(help="In 16 bits, rounding alone can change a token.")] = Dtype.float32,
    store: Annotated[
        str | None, typer.Option(metavar="DIR", help="A store to keep; by default a temporary one.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a long prompt, then answer it again in a new process from disk.

    \b
    Example:
      kvoffload demo --model /models/llama-8b --prompt-file contract.txt
    """
    text = _read_prompt(prompt, prompt_file)
    runners = entry_points(group="kvoffload.demo")
    if "transformers" not in runners.names:
        raise KVOffloadError("the transformers connector is not registered: install kvoffload again")
    run = runners["transformers"].load()

    runs = {}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvoffload-demo-")) if store is None else store
        events = run(
            model=model, prompt=text, store=str(store_path(folder)), dtype=dtype, max_new_tokens=max_new_tokens
        )
        for event in stack.enter_context(contextlib.closing(events)):
            if event.pop("type") == "progress":
                print(plain(event["message"]), file=sys.stderr)
            else:
                runs[event.pop("run")] = event

    first, restart, salted = (runs[name] for name in _RUNS)
    equal = first["token_ids"] == restart["token_ids"] == salted["token_ids"]
    if as_json:
        print_json({"model": model, "tokens_equal": equal, "runs": runs})
    else:
        _print_runs(runs, equal)
    failures = {
        "the answers differ": not equal,
        "the new process found nothing on disk": not restart["cached_tokens"],
        "the salted request did not miss": salted["cached_tokens"],
    }
    if failed := [message for message, happened in failures.items() if happened]:
        print_error("; ".join(failed))
        raise typer.Exit(EXIT_FAILED)


def _read_prompt(prompt: str | None, path: Path | None) -> str | None:
    from kvoffload.warmup.reading import streams

    if path is not None:
        if prompt is not None:
            raise InputError("give --prompt or --prompt-file, not both")
        try:
            with streams.open_binary(path) as file:
                prompt = streams.open_text(file)[1].read(streams.MAX_RECORD_LENGTH + 1)
        except streams.READ_ERRORS as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if prompt is None:
        return None
    if not prompt.strip():
        raise InputError("the prompt is empty")
    if len(prompt) > streams.MAX_RECORD_LENGTH:
        raise InputError(f"cannot use the prompt: {streams.TOO_LONG}")
    if not streams.is_text(prompt):
        raise InputError(f"cannot use the prompt: {streams.NOT_TEXT}")
    return prompt.replace("\r\n", "\n").replace("\r", "\n")


def _print_runs(runs: Mapping[str, Any], equal: bool) -> None:
    print()
    rows = [
        (label, runs[name]["prompt_tokens"], runs[name]["cached_tokens"], f"{runs[name]['first_token_seconds']:.3f} s")
        for name, label in _RUNS.items()
    ]
    print_table(("Run", "Prompt tokens", "From the cache", "First token"), rows)
    print()
    for name in ["restart"] if equal else _RUNS:
        print(f"Answer{'' if equal else f' ({_RUNS[name]})'}: {plain(' '.join(runs[name]['text'].split()))}")
    print(f"The tokens of the three answers {'are equal' if equal else 'differ'}.")
    if runs["restart"]["cached_tokens"]:
        # In a store that already holds the prompt, only the salted run computes all of it.
        cold = runs["salted" if runs["first"]["cached_tokens"] else "first"]
        speedup = cold["first_token_seconds"] / runs["restart"]["first_token_seconds"]
        print(f"From disk, the first token came {speedup:.1f} times as fast.")
    if not runs["salted"]["cached_tokens"]:
        print("The salted request missed: tenants share nothing.")
