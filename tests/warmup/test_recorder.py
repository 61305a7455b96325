"""The middleware around a small ASGI application. test_routes.py has it in `vllm serve`."""

import asyncio
import errno
import json
import stat
import threading

import aiofiles.threadpool
import httpx
import pytest

from kvoffload.units import MIB
from kvoffload.warmup import recording
from kvoffload.warmup.reading import read_prompts
from kvoffload.warmup.recording import Options
from kvoffload_vllm.recorder import Recorder
from tests.warmup.bodies import BODIES

ROUTE = "/v1/completions"


async def echo(scope, receive, send):
    if scope["type"] == "lifespan":
        await send({"type": "lifespan.shutdown.complete"})
        return
    body, more = b"", True
    while more:
        event = await receive()
        body, more = body + event["body"], event.get("more_body")
    await send({"type": "http.response.start", "status": 401 if b"stranger" in body else 200})
    await send({"type": "http.response.body", "body": body})


def serve(options, requests, before_shutdown=lambda: None):
    """Send each (route, body) in two pieces, see it answered unchanged, and shut down."""

    async def pieces(data):
        yield data[:9]
        yield data[9:]

    async def run():
        app = Recorder(echo, options)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            for route, body in requests:
                data = body if isinstance(body, bytes) else json.dumps(body, indent=1).encode()
                response = await client.post(route, content=pieces(data), headers={"Authorization": "Bearer a-key"})
                assert response.content == data
        before_shutdown()
        await app({"type": "lifespan"}, None, lambda event: asyncio.sleep(0))

    asyncio.run(run())


def numbered(count, size=0, start=0):
    return [(ROUTE, {"prompt": f"{number} {'x' * size}"}) for number in range(start, start + count)]


def numbers(folder):
    return [int(prompt.text.split()[0]) for prompt in read_prompts(folder)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_SECONDS_TO_FINISH", 60)
    return tmp_path / "requests"


def test_bodies_are_kept_with_their_routes_in_private_files_and_without_headers(folder):
    serve(Options(folder), [(f"/root{route}", body(0)) for route, body in BODIES.items()])
    (file,) = folder.iterdir()
    records = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(it["url"], it["body"]) for it in records] == [(route, body(0)) for route, body in BODIES.items()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    assert "a-key" not in file.read_text()
    assert [(it.api, it.sent_at > 0) for it in read_prompts(folder)] == [
        (api, True) for api in ("chat", "messages", "responses")
    ]


@pytest.mark.parametrize("salted", [False, True])
def test_what_is_left_out(folder, salted):
    requests = [
        (ROUTE, {"prompt": "1", "cache_salt": "acme"}),
        (ROUTE, b'{"prompt": "2", "cache\\u005fsalt": "acme"}'),
        (ROUTE, {"prompt": "3 stranger"}),
        (ROUTE, {"prompt": "4", "kv_transfer_params": {"kvoffload_warmup": True}}),
        (f"{ROUTE}/render", {"prompt": "5"}),
        (ROUTE, b'{"prompt": "6'),
        (ROUTE, {"prompt": "9", "kv_transfer_params": {"max_offload_tokens": 0}}),
        (ROUTE, {"prompt": "7", "cache_salt": None, "kv_transfer_params": {"kvoffload": "on"}}),
        *(
            (ROUTE, {"prompt": "8", "kv_transfer_params": {"kvoffload": it}})
            for it in ("off", "read_only", False, None)
        ),
    ]
    serve(Options(folder, salted=salted), requests)
    assert numbers(folder) == [1, 2, 7][0 if salted else 2 :]


def test_a_sample(folder):
    serve(Options(folder, sample=0.25), numbered(600))
    assert 70 < len(numbers(folder)) < 240


def test_the_oldest_files_make_room_also_after_a_restart(folder, caplog):
    folder.mkdir()
    (folder / ".notes").write_text("not ours")
    for start in (0, 150):
        serve(Options(folder, size=MIB), [*numbered(150, 10_000, start), *numbered(1, 70_000)])
        kept = numbers(folder)
        assert kept == list(range(kept[0], start + 150))
        assert 0.8 * MIB < sum(path.stat().st_size for path in folder.iterdir()) <= MIB
    assert (folder / ".notes").exists() and "larger than" in caplog.text


def test_requests_are_answered_while_the_disk_hangs_and_the_queue_is_bounded(folder, monkeypatch, caplog):
    answered, real_open = threading.Event(), recording._open_private
    monkeypatch.setattr(recording, "_open_private", lambda *given: answered.wait(60) and real_open(*given))
    monkeypatch.setattr(recording, "_MAX_QUEUED_BYTES", 10_500)
    serve(Options(folder), numbered(50, 1000), before_shutdown=answered.set)
    assert numbers(folder) == list(range(10)) and caplog.text.count("does not keep up") == 1


def test_recording_goes_on_after_a_full_disk_and_its_half_lines_are_not_read(folder, monkeypatch, caplog):
    monkeypatch.setattr(recording, "_BATCH_BYTES", 1)
    real_write = aiofiles.threadpool.AsyncBufferedIOBase.write

    async def write(file, data):
        if b'"0 "' in data or b'"2 "' in data:
            await real_write(file, data[:9])
            raise OSError(errno.ENOSPC, "No space left on device")
        return await real_write(file, data)

    monkeypatch.setattr(aiofiles.threadpool.AsyncBufferedIOBase, "write", write)
    serve(Options(folder), numbered(4))
    assert numbers(folder) == [1, 3] and "No space left" in caplog.text


def test_the_folder_is_read_while_files_come_and_go(folder):
    for start in range(3):
        serve(Options(folder), numbered(1, start=start))
    _, second, last = sorted(folder.iterdir())
    last.with_stem(f"{last.stem}0").touch()
    reading = read_prompts(folder)
    first = next(reading)
    second.unlink()
    assert [first.text, *(prompt.text for prompt in reading)] == ["0 ", "2 "]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"DIR": ""}, "KVOFFLOAD_RECORD_DIR must name"),
        ({"SIZE": "5"}, "at least 1MiB"),
        ({"SAMPLE": "10"}, "KVOFFLOAD_RECORD_SAMPLE: '10' is not a share"),
        ({"SALTED": "maybe"}, "KVOFFLOAD_RECORD_SALTED"),
        ({"DIR": "/dev/null/requests"}, "Not a directory"),
    ],
)
def test_bad_options_are_logged_and_cost_no_request(folder, variables, cause, monkeypatch, caplog):
    for name, value in ({"DIR": str(folder)} | variables).items():
        monkeypatch.setenv(f"KVOFFLOAD_RECORD_{name}", value)
    serve(None, numbered(2))
    assert cause in caplog.text and not folder.exists()
