import subprocess
import sys

import typer

import kvoffload as kv
from kvoffload.cli.app import build_app
from tests.tiers.kit import BLOCK_TOKENS, load

SQL = kv.Lora("sql", "aa" * 32)
HOSTILE = '\x1b]0;title\x07\x1b[31m[bold]\u202e\x9b</script><img src=x onerror="document.title=1">{{data}}\n'


def _walk(group, above=()):
    for name, command in group.commands.items():
        if not hasattr(command, "commands") or command.invoke_without_command:
            yield " ".join((*above, name)), command
        if hasattr(command, "commands"):
            yield from _walk(command, (*above, name))


COMMANDS = dict(_walk(typer.main.get_command(build_app())))


def ids(*stretches, extra=0):
    """The tokens of kit.chain(*stretches) as --tokens takes them, and some more that fill no block."""
    tokens = [token for token, blocks in stretches for _ in range(blocks * BLOCK_TOKENS)]
    return ",".join(map(str, tokens + [9] * extra))


def hit(store, chain, times=1):
    for _ in range(times):
        assert load(store, chain) == len(chain)
        store.flush()


def all_bytes(path):
    return b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())


def run(*arguments):
    """Run the command in a process of its own, and return what it printed."""
    done = subprocess.run([sys.executable, "-m", "kvoffload", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
