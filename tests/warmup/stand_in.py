"""A loopback server that speaks vLLM's API over a real store, and can be made to misbehave as vLLM cannot."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kvoffload as kv
from tests.tiers import kit

BLOCK = kit.BLOCK_TOKENS


def tokens_of(body):
    if "messages" in body:
        text = "".join(f"<{m['role']}>{m['content']}</>" for m in body["messages"]) + "<assistant>"
        return list(text.encode())
    return list(body["prompt"].encode()) if isinstance(body["prompt"], str) else body["prompt"]


class StandIn:
    """Without a store it is a plain OpenAI server. `before(body)` may answer with (status, headers, reply)."""

    def __init__(self, path=None, *, weights="ab", adapters=("sql",), port=0, **settings):
        self.store = path and kit.open_store(path, **{"compression": "off"} | settings)
        self.namespace, self.adapters = kit.namespace(weights=weights), adapters
        self.requests, self.keys, self.computed_blocks, self.saves = [], set(), 0, True
        self.before = lambda body: None
        self._counting = threading.Lock()
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                stand_in.keys.add(self.headers.get("Authorization"))
                status, headers, reply = stand_in.answer(self.path, body)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_POST = do_GET

            def log_message(self, *arguments):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self._http.handle_error = lambda *arguments: None
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def chain(self, body):
        lora = kv.Lora(body["model"], "01" * 32) if body.get("model") in self.adapters else None
        return self.namespace.chain(tokens_of(body), lora=lora, cache_salt=body.get("cache_salt"))

    def stored_tokens(self, body):
        return self.store.lookup(self.chain(body)) * BLOCK

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {}, {"data": [{"id": "base"}, *({"id": name, "parent": "base"} for name in self.adapters)]}
        if path == "/tokenize":
            return (200, {}, {"tokens": tokens_of(body)}) if self.store else (404, {}, {})
        if body.get("prompt") != "a":
            self.requests.append(body)
            if fault := self.before(body):
                return fault
        reply, chain = {"usage": {"prompt_tokens": len(tokens_of(body))}}, self.chain(body)
        if self.store:
            missing = len(chain) - self.store.lookup(chain)
            with self._counting:
                self.computed_blocks += missing
            if self.saves and chain:
                self.store.save(chain, kit.kv_for(chain))
        if self.store and "kv_transfer_params" in body:
            receipt = {
                "namespace": self.namespace.id,
                "block_tokens": BLOCK,
                "block_bytes": kit.BLOCK_BYTES,
                "lora": chain.lora and vars(chain.lora),
                "saves": self.store.mode == "on",
                "hashes": b"".join(chain.hashes).hex(),
            }
            reply["kv_transfer_params"] = {"kvoffload_receipt": receipt}
        return 200, {}, reply

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()
        if self.store:
            self.store.close()
