"""`vllm serve` on a free loopback port."""

import json
import os
import signal
import socket
import sys
import time

import httpx
import psutil

from tests.rig.engine import Answer, engine_arguments
from tests.rig.forks import DEADLINE_SECONDS, Fork


def wait_until(condition, seconds=120):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A server with the connector on `store`, or with none. Other arguments become flags.

    `fresh` starts a new interpreter instead of a fork: slower, but it obeys variables such as PYTHONHASHSEED.
    """

    def __init__(self, model, store=None, *, settings=None, env=None, fresh=False, before=None, **arguments):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.model = arguments.get("served_model_name", str(model))
        self.client = httpx.Client(base_url=self.url, timeout=DEADLINE_SECONDS, trust_env=False)
        flags = _flags(engine_arguments(store, settings, arguments) | {"host": "127.0.0.1", "port": port})
        self._fork = Fork(env)
        if before:
            self._fork.call(before)
        self._process = psutil.Process(self._fork.pid)
        self._fork.start(_run, ["serve", str(model), *flags], fresh)
        try:
            wait_until(self._is_healthy, DEADLINE_SECONDS)
        except BaseException:
            self.kill()
            raise

    @property
    def log(self):
        return self._fork.log

    def _is_healthy(self):
        assert self._process.is_running(), f"vllm serve exited:\n{self.log[-8000:]}"
        try:
            return self.client.get("/health").is_success
        except httpx.TransportError:
            return False

    def ask(self, prompt, max_tokens=8, **body):
        """A greedy completion of a string or a list of tokens."""
        request = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        response = self.client.post(
            "/v1/completions", json=request | {"ignore_eos": True, "return_token_ids": True} | body
        )
        assert response.is_success, response.text
        reply = response.json()
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Answer(reply["choices"][0]["token_ids"], cached, reply["choices"][0]["text"])

    def send(self, signal_number):
        self._process.send_signal(signal_number)

    def wait(self):
        wait_until(lambda: not self._process.is_running())

    def wait_for_engine(self):
        """Until the engine's processes have ended. With a request open, the HTTP server may outlive them for good."""

        def has_ended():
            try:
                return all(child.status() == psutil.STATUS_ZOMBIE for child in self._process.children())
            except psutil.NoSuchProcess:
                return not self._process.is_running()

        wait_until(has_ended)

    def close(self):
        """SIGTERM, as an orchestrator would send it, then wait for the exit."""
        try:
            if self._process.is_running() and not self.client.is_closed:
                self.send(signal.SIGTERM)
                self.wait()
        finally:
            self.kill()

    def kill(self):
        self.client.close()
        self._fork.kill()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error is None:
            self.close()
        else:
            print(self.log[-6000:])
            self.kill()


class Headless:
    """A further node of a server, with workers alone. It comes up together with the first."""

    def __init__(self, model, *, env=None, before=None, **arguments):
        flags = [flag for flag in _flags(engine_arguments(None, None, arguments)) if "tokens-details" not in flag]
        self._fork = Fork(env)
        if before:
            self._fork.call(before)
        self._fork.start(_run, ["serve", str(model), "--headless", *flags], False)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error:
            print(self._fork.log[-6000:])
        self._fork.kill()


def _flags(arguments):
    flags = ["--enable-prompt-tokens-details"]
    for name, value in arguments.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        else:
            flags += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


def _run(arguments, fresh):
    if fresh:
        os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments])
    import traceback

    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    try:
        main()
    except Exception:
        traceback.print_exc()
    sys.exit()
