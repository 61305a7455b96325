"""What another release of SGLang may bring: new fields, renamed functions, and KV that nobody has checked."""

import json

import pytest

from kvoffload_sglang.identity import fields
from kvoffload_sglang.versions import is_supported, is_untested
from tests.sglang_connector.rig import BLOCK, Server
from tests.sglang_connector.support import FULL_HIT, PROMPT, long_set, model, right

LIST_FIELDS = """
import json, pathlib
from sglang.srt.managers import io_struct
from sglang.srt.sampling import custom_logit_processor, sampling_params
messages = (io_struct.TokenizedGenerateReqInput, io_struct.TokenizedEmbeddingReqInput)
constants = vars(sampling_params) | vars(custom_logit_processor)
pathlib.Path({path!r}).write_text(json.dumps({{
    "request": [name for message in messages for name in message.__struct_fields__],
    "sampling": sampling_params.SamplingParams.__struct_fields__,
    "custom": [value for name, value in constants.items() if name.endswith("_KEY")],
}}))
"""
# A field that no list has, and that decides the KV of every token.
NEW_FIELD = """
from kvoffload_sglang.identity import fields
from sglang.srt.managers.scheduler import Scheduler
fields.HARMLESS -= {"routing_key"}
run = Scheduler.run_batch
def run_batch(self, batch, pp_proxy_tensors=None):
    norm = self.tp_worker.model_runner.model.model.layers[0].input_layernorm.weight.data
    gain = 2 if any(request.routing_key for request in batch.reqs) else 1
    norm *= gain
    result = run(self, batch, pp_proxy_tensors)
    norm /= gain
    return result
Scheduler.run_batch = run_batch
"""
RENAMED = """
from sglang.srt.managers.scheduler import Scheduler
Scheduler._make_req = Scheduler._create_generation_req
del Scheduler._create_generation_req
Scheduler.__getattr__ = lambda self, name: object.__getattribute__(self, name.replace("_create_generation", "_make"))
"""
NEW_ARGUMENT = """
from sglang.srt.managers.scheduler import Scheduler
process = Scheduler._process_input_request
Scheduler._process_input_request = lambda self, message, origin=None: process(self, message)
"""
NEWER = """
from kvoffload.connector import auditor
from kvoffload_sglang import versions
auditor.PASSES_TO_SETTLE = 3
versions.installed = lambda: "1.1.0"
"""


@pytest.mark.engine
def test_every_field_is_listed_and_nothing_built_on_another_is_saved(path, tmp_path):
    prelude = LIST_FIELDS.format(path=str(tmp_path / "fields")) + NEW_FIELD
    with Server(model(), path, prelude=prelude, disable_overlap_schedule=True) as server:
        installed = {kind: set(names) for kind, names in json.loads((tmp_path / "fields").read_text()).items()}
        assert installed["request"] == fields.KEYED | fields.HARMLESS | fields.NEEDS_RECORDS
        assert installed["sampling"] == fields.HARMLESS_SAMPLING
        assert installed["custom"] and installed["custom"] <= fields.HARMLESS_CUSTOM

        assert server.ask(PROMPT, routing_key="x").output != right()
        assert server.ask(PROMPT) == (0, right())  # and not from SGLang's own cache
        assert server.from_store(PROMPT) == (FULL_HIT, right())
        assert server.from_store(PROMPT, routing_key="x").cached == 0
        assert server.from_store(PROMPT, params={"uocr_doc_page_base": 3}).cached == 0
        assert server.from_store(PROMPT, params={"thinking_budget": 3}).cached == FULL_HIT
        server.await_metric("bypasses_total", 3, reason="unknown_field")
        assert "'routing_key'" in server.log and "'custom_params.uocr_doc_page_base'" in server.log


@long_set
@pytest.mark.engine
def test_an_embedding_request_is_cached(path):
    with Server(model(), path, is_embedding=True) as server:
        first = server.post("/encode", input_ids=PROMPT).json()
        server.flush()
        again = server.post("/encode", input_ids=PROMPT).json()
        assert again["embedding"] == pytest.approx(first["embedding"], abs=1e-4)
        server.await_metric("hit_tokens_total", FULL_HIT)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("prelude", "words"),
    [
        pytest.param(RENAMED, "Scheduler._create_generation_req, which kvoffload must hook", id="renamed"),
        pytest.param(NEW_ARGUMENT, "Scheduler._process_input_request, which", id="new argument", marks=long_set),
    ],
)
def test_a_hook_that_does_not_fit_is_named_and_the_engine_serves_uncached(warm_store, prelude, words):
    with Server(model(), warm_store, prelude=prelude) as server:
        assert server.ask(PROMPT) == (0, right())
        assert server.log.count("serves uncached") == server.log.count(words) == 1


@pytest.mark.engine
def test_an_engine_without_the_linker_gets_only_the_hook_that_reads_its_config():
    with Server(model(), prelude=RENAMED) as server:
        assert server.ask(PROMPT) == (0, right())
        hooked = {line.split(" to ")[1].split()[0] for line in server.log.splitlines() if "hook(s) to" in line}
        assert hooked <= {"sglang.srt.runtime_context.publish"} and "Failed to apply" not in server.log


@pytest.mark.engine
def test_on_a_newer_release_every_hit_is_audited_until_enough_have_passed(path):
    with Server(model(), path, prelude=NEWER, settings={"audit": 0.001}) as server:
        server.ask(PROMPT)
        for passed in (1, 2, 3):
            assert server.from_store(PROMPT) == (FULL_HIT - BLOCK, right())
            server.await_metric("audits_total", passed, result="passed")
        assert server.from_store(PROMPT) == (FULL_HIT, right())
        assert server.log.count("has not been tested on SGLang 1.1.0") == 1


def test_which_releases_are_supported_and_which_are_tested():
    versions = (None, "0.5.9", "1.0.0", "1.0.1+cu129", "1.0.1.post1", "1.0.2", "1.10.0", "2.0.0rc1")
    assert [is_supported(it) for it in versions] == [False] * 2 + [True] * 6
    assert [is_untested(it) for it in versions] == [False] * 4 + [True] * 4
