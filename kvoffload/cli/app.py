"""The `kvoffload` command. A verb's module is imported only when it is used."""

import importlib
import io
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from kvoffload.cli.common import EXIT_BAD_INPUT, EXIT_FAILED, print_error
from kvoffload.errors import InputError, KVOffloadError

# Verb -> "module:attribute" under kvoffload.cli, of a function or of a Typer with verbs of its own.
COMMANDS = {
    "serve": "serve:serve",
    "stats": "stats:stats",
    "ls": "ls:ls",
    "show": "show:show",
    "explain": "explain:explain",
    "report": "report:report",
    "simulate": "simulate:simulate",
    "doctor": "doctor:doctor",
    "config": "config:config",
    "pin": "pin:pin",
    "unpin": "pin:unpin",
    "warm": "warm:warm",
    "gc": "gc:gc",
    "verify": "verify:verify",
    "purge": "purge:purge",
    "migrate": "migrate:app",
    "export": "bundles:export",
    "import": "bundles:import_",
    "fingerprint": "fingerprint:fingerprint",
    "demo": "demo:demo",
}

_EXIT_BROKEN_PIPE = 141


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kvoffload {version('kvoffload')}")
        raise typer.Exit


def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, clean and warm a kvoffload store, with or without an engine running.

    Exit codes: 0 done, 1 damage found or work partly failed, 2 bad usage or input.
    """


def build_app(only: str | None = None) -> typer.Typer:
    app = typer.Typer(
        name="kvoffload",
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for verb in [only] if only in COMMANDS else COMMANDS:
        module, attribute = COMMANDS[verb].split(":")
        command = getattr(importlib.import_module(f"kvoffload.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=verb)
        else:
            # Its whole first line, which the list of commands would otherwise cut off.
            app.command(verb, short_help=command.__doc__.partition("\n")[0])(command)
    return app


def main() -> None:
    logging.basicConfig(format="kvoffload: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no reason to fail
    try:
        try:
            build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="kvoffload")
        except SystemExit as ending:
            if isinstance(ending.__context__, BrokenPipeError):  # which typer turns into a plain failure
                raise ending.__context__ from None
            raise
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        sys.exit(_EXIT_BROKEN_PIPE)
    except (KVOffloadError, OSError) as error:
        print_error(str(error))
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
