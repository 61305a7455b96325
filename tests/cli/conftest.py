import dataclasses
import io
import json
import sys

import pytest

from kvoffload.cli.app import main


@dataclasses.dataclass
class Done:
    code: int
    out: str
    err: str


class Cli:
    """Runs `kvoffload` in this process, which saves an interpreter's start for each call."""

    def __init__(self, path, monkeypatch, capsys):
        self._path, self._monkeypatch, self._capsys = path, monkeypatch, capsys

    def bare(self, *arguments, stdin=b""):
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["kvoffload", *map(str, arguments)])
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        with pytest.raises(SystemExit) as ended:
            main()
        return Done(ended.value.code or 0, *self._capsys.readouterr())

    def __call__(self, *arguments, code=0, stdin=b""):
        """On the test's store."""
        done = self.bare(*arguments, "--store", self._path, stdin=stdin)
        assert done.code == code, done
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).out)

    def refusal(self, *arguments, **options):
        """The one line of a command that turns down its input."""
        done = self(*arguments, code=2, **options)
        assert (done.out, done.err.count("\n")) == ("", 1)
        return done.err


@pytest.fixture
def cli(path, monkeypatch, capsys):
    return Cli(path, monkeypatch, capsys)
