"""The options by which `explain`, `pin`, `unpin` and `purge` are given prompts."""

import base64
import contextlib
import dataclasses
import functools
import inspect
import mimetypes
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from kvoffload.cli.selectors import ModelsOption, NamespacesOption, SaltFileOption, read_salts
from kvoffload.errors import InputError
from kvoffload.maintenance.selection import select_namespaces
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.warmup.api import connect
from kvoffload.warmup.chains import Chains
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.prompt import Prompt
from kvoffload.warmup.reading import FieldRoles, Source, require_prompts
from kvoffload.warmup.reading.roles import parse_field_flags

_SERVER_SECONDS = 3.0  # that it may be down, since someone is waiting

FilesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="FILE", help="Request bodies, chat messages or texts, as warm reads them; - is stdin."),
]
FieldOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=ROLE", help="Which field or column of a file is which, as in question=user. May be repeated."
    ),
]


def field_roles(flags: Sequence[str] | None) -> FieldRoles:
    return FieldRoles(parse_field_flags(flags))


@dataclasses.dataclass(frozen=True)
class PromptOptions:
    """A prompt, and how to turn it into tokens."""

    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="A prompt, with no chat template.")] = None
    tokens: Annotated[str | None, typer.Option(metavar="IDS", help="A prompt as token ids: 1,15,284.")] = None
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Take the tokens from this running server. It computes nothing.")
    ] = None
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model's folder or id, if its name in ls does not find it.")
    ] = None
    engine_args: Annotated[
        str | None,
        typer.Option(metavar="FLAGS", help="The engine's flags that change tokens, such as --chat-template."),
    ] = None
    field: FieldOption = None

    def read(self, files: Sequence[str] | None) -> list[Prompt]:
        """Return all the prompts that were given, perhaps none. Any that cannot be read raises `InputError`."""
        sources = self.sources(files)
        return require_prompts(sources, field_roles(self.field)) if sources else []

    def sources(self, files: Sequence[str] | None, images: Sequence[str] | None = None) -> list[Source]:
        sources: list[Source] = [*(files or ())]
        if images:
            if files or self.tokens is not None:
                raise InputError("--image goes with --prompt; in a request body, give images as image_url parts")
            content = [*map(_image_part, images), *([{"type": "text", "text": self.prompt}] if self.prompt else [])]
            sources.append({"messages": [{"role": "user", "content": content}]})
        elif self.prompt is not None:
            sources.append({"prompt": self.prompt})
        if self.tokens is not None:
            if not re.fullmatch(r"\s*\[?[\s,]*(?:[0-9]{1,10}(?:[\s,]+|\b))+\]?\s*", self.tokens):
                raise InputError("--tokens takes whole numbers, separated by commas or spaces")
            sources.append({"prompt_token_ids": [int(number) for number in re.findall("[0-9]+", self.tokens)]})
        return sources

    def chains(self, catalog: Catalog, stack: contextlib.ExitStack) -> Chains:
        """Return what gives prompts their keys. `stack` closes its connection to the server."""
        try:
            arguments = shlex.split(self.engine_args or "")
        except ValueError as error:
            raise InputError(f"--engine-args cannot be read: {error}") from None
        adapters, server = self._adapter_folders(), None
        if self.server is not None:
            server = stack.enter_context(connect(self.server, None, Clock(), _SERVER_SECONDS))
        return Chains(catalog, tokenizer=self.tokenizer, arguments=arguments, adapters=adapters, server=server)

    def _adapter_folders(self) -> Mapping[str, str]:
        return {}


@dataclasses.dataclass(frozen=True)
class RequestOptions(PromptOptions):
    """A prompt with its adapter and salt, and the namespaces to look for it in."""

    adapter: Annotated[
        str | None, typer.Option(metavar="NAME[=DIR]", help="The request's adapter; without DIR, each stored version.")
    ] = None
    salt: Annotated[str | None, typer.Option(metavar="TEXT", help="The request's cache salt.")] = None
    salt_file: SaltFileOption = None
    namespace: NamespacesOption = None
    model: ModelsOption = None

    def read(self, files: Sequence[str] | None) -> list[Prompt]:
        prompts = super().read(files)
        return list(map(self.overrides(), prompts))

    def overrides(self) -> Callable[[Prompt], Prompt]:
        """Return what gives a prompt the salt and adapter of the options, which win over its own."""
        salts = read_salts(None if self.salt is None else [self.salt], self.salt_file)
        if len(salts) > 1:
            raise InputError(f"a request has one salt, and {len(salts)} were given")
        name = None if self.adapter is None else self.adapter.partition("=")[0]
        if name == "":
            raise InputError("--adapter has no name")
        return lambda p: replace(p, cache_salt=salts[0] if salts else p.cache_salt, adapter=name or p.adapter)

    def namespaces(self, catalog: Catalog) -> set[str]:
        """Return the ids of the chosen namespaces, which are none if none was chosen."""
        return select_namespaces(catalog, self.namespace or (), self.model or ())

    def _adapter_folders(self) -> Mapping[str, str]:
        name, _, folder = (self.adapter or "").partition("=")
        if folder and not os.path.exists(folder):
            raise InputError(f"there is no adapter at {folder}")
        return {name: folder} if folder else {}


def takes_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer, which knows only flat parameters, the fields of a command's first one, a `PromptOptions`."""
    first, *others = inspect.signature(command).parameters.values()
    fields = inspect.signature(first.annotation).parameters

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        command(first.annotation(**{name: given.pop(name) for name in fields}), **given)

    parameters = [*fields.values(), *others]
    vars(flat)["__signature__"] = inspect.Signature(parameters)
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def ids_and_files(words: Sequence[str] | None) -> tuple[list[str], list[str]]:
    ids = [word for word in words or () if re.fullmatch("[0-9a-fA-F]+", word) and not os.path.exists(word)]
    return ids, [word for word in words or () if word not in ids]


def _image_part(path: str) -> dict[str, Any]:
    try:
        encoded = base64.b64encode(Path(path).read_bytes()).decode()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    kind = mimetypes.guess_type(path)[0] or "image/png"
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{encoded}"}}
