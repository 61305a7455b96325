"""`max_offload_tokens`, `max_load_tokens` and `kv_load_tiers` in a request's `kv_transfer_params`."""

import shutil

import pytest

from kvoffload_vllm.scheduler.limits import Limits, read_limits
from tests.rig import BLOCK, Engine, random_tokens, tiny_model
from tests.vllm_connector.support import FULL_HIT, PROMPT, from_store, warnings_in, with_mode, with_parameters

LOCAL, REMOTE = ({"medium": "storage", "locality": where} for where in ("local", "remote"))


@pytest.mark.parametrize(
    ("parameters", "limits", "complaints"),
    [
        (None, Limits(), 0),
        ({"max_offload_tokens": 0, "max_load_tokens": 10**30}, Limits(saved_tokens=0), 0),
        ({"max_offload_tokens": "64", "max_load_tokens": True}, Limits(), 2),
        ({"max_load_tokens": -1, "max_offload_tokens": None}, Limits(), 1),
        ({"kv_load_tiers": []}, Limits(reads_disk=False, reads_shared=False), 0),
        ({"kv_load_tiers": [{"medium": "CPU"}]}, Limits(reads_disk=False, reads_shared=False), 0),
        ({"kv_load_tiers": [{"medium": "STORAGE"}]}, Limits(), 0),
        ({"kv_load_tiers": [{"locality": "LOCAL"}, {"medium": "tape"}, {"medium": []}]}, Limits(reads_shared=False), 1),
        ({"kv_load_tiers": ["disk"]}, Limits(), 1),
        ({"kv_load_tiers": "disk"}, Limits(), 1),
    ],
)
def test_values_are_read_as_vllm_reads_them(parameters, limits, complaints):
    heard = []
    assert (read_limits(parameters, heard.append), len(heard)) == (limits, complaints)


@pytest.mark.engine
def test_a_request_saves_and_loads_only_what_and_where_it_allows(tmp_path, right_tokens):
    def hit(**parameters):
        answer = from_store(engine, with_parameters(PROMPT, kvoffload="read_only", **parameters))
        assert answer.tokens == right_tokens
        return answer.cached

    (tmp_path / "shared").mkdir()
    store, settings = tmp_path / "store", {"shared": f"file://{tmp_path}/shared"}
    with Engine(tiny_model(), store, settings=settings) as engine:
        engine.ask(with_parameters(PROMPT, max_offload_tokens=0))
        assert hit() == 0
        engine.ask(with_parameters(PROMPT, max_offload_tokens=4 * BLOCK + 31))
        assert hit() == 4 * BLOCK
        engine.ask(PROMPT)
        assert [hit(max_load_tokens=most) for most in (0, 3 * BLOCK + 5, 10**6)] == [0, 3 * BLOCK, FULL_HIT]
        engine.forget()
        engine.ask(with_mode(PROMPT[: 2 * BLOCK] + random_tokens(5, seed=1), "off"))
        assert engine.ask(with_parameters(PROMPT, max_load_tokens=BLOCK)).cached == 3 * BLOCK  # past the engine's own
        assert hit(kv_load_tiers=[]) == FULL_HIT  # from RAM
        assert hit(max_load_tokens="none") == FULL_HIT
    (warning,) = warnings_in(engine.log)
    assert "max_load_tokens must be a whole number" in warning

    with Engine(tiny_model(), store, settings=settings | {"ram_size": 0}) as engine:
        assert [hit(kv_load_tiers=tiers) for tiers in ([], [REMOTE], [LOCAL])] == [0, 0, FULL_HIT]
    shutil.rmtree(store)
    with Engine(tiny_model(), store, settings=settings | {"ram_size": 0}) as engine:
        assert [hit(kv_load_tiers=tiers) for tiers in ([], [LOCAL], [REMOTE])] == [0, 0, FULL_HIT]
