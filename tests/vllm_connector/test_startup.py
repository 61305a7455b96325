"""Wrong settings stop the engine with their cause. Anything else that is in the way leaves it serving uncached."""

import pytest

from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.records import Records
from kvoffload_vllm import versions
from tests.rig import BLOCK, Engine, tiny_model
from tests.vllm_connector.support import FULL_HIT, PROMPT, from_store, outcome, packs, warnings_in

pytestmark = pytest.mark.engine


def pretend_version(version):
    def pretend():
        import vllm

        vllm.__version__ = version

    return pretend


def assert_serves_uncached(store, right_tokens, cause, **arguments):
    with Engine(tiny_model(), store, **arguments) as engine:
        for _ in range(2):
            engine.forget()
            assert outcome(engine.ask(PROMPT)) == (0, right_tokens)
    (warning,) = warnings_in(engine.log)
    assert "serves uncached" in warning and cause in warning


@pytest.mark.parametrize(("version", "why"), [("0.29.1", "not been tested"), ("0.1.dev1", "does not say")])
def test_an_old_vllm_is_refused_and_told_why(tmp_path, version, why):
    with pytest.raises(RuntimeError, match=f"cannot run on vLLM {version}: .*{why}.* Install vLLM 0.30 to 0"):
        Engine(tiny_model(), tmp_path, before=pretend_version(version))
    assert not any(tmp_path.iterdir())


def test_a_newer_vllm_starts_with_a_warning_a_namespace_of_its_own_and_audits(warm_store, right_tokens):
    with Engine(tiny_model(), warm_store, before=pretend_version("0.99.0")) as engine:
        assert outcome(engine.ask(PROMPT)) == (0, right_tokens)
        for _ in range(3):
            assert outcome(from_store(engine, PROMPT)) == (FULL_HIT - BLOCK, right_tokens), "an audit computes a block"
    untested, cold_start = warnings_in(engine.log)
    assert "0.99" in untested
    assert versions.name(versions.installed()) in cold_start and "0.99" in cold_start
    assert len(Records(Layout(warm_store)).namespaces()) == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"disk_size": "10 parsecs"}, "disk_size: .*parsecs"),
        ({"ram_sise": "1GiB"}, "unknown setting 'ram_sise'.*ram_size"),
        ({"ram_size": 8}, "ram_size: 8 is less than .* without a unit"),
        ({"ram_size": "900TiB"}, "memory is limited to"),
    ],
)
def test_a_wrong_setting_stops_the_engine(tmp_path, settings, cause):
    with pytest.raises(RuntimeError, match=f"InputError: .*{cause}"):
        Engine(tiny_model(), tmp_path / "store", settings=settings)


def test_somebody_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(RuntimeError, match="not a kvoffload store"):
        Engine(tiny_model(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_no_store_is_named():
    with pytest.raises(RuntimeError, match='set "store" in kv_connector_extra_config'):
        Engine(tiny_model(), kv_transfer_config={"kv_connector": "KVOffloadConnector", "kv_role": "kv_both"})


def test_the_store_may_come_from_the_environment_and_be_a_fresh_volume(warm_store, tmp_path):
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    bare = {"kv_connector": "KVOffloadConnector", "kv_role": "kv_both"}
    with Engine(tiny_model(), kv_transfer_config=bare, env={"KVOFFLOAD_STORE": str(tmp_path / "volume")}) as engine:
        engine.ask(PROMPT)
    assert sum(header.blocks * header.block_tokens for header, _ in packs(tmp_path / "volume")) == FULL_HIT


def test_an_unusable_volume(tmp_path, right_tokens):
    (tmp_path / "mount").symlink_to(tmp_path / "not/mounted")
    assert_serves_uncached(tmp_path / "mount/store", right_tokens, "cannot create a store")


def test_a_store_of_a_newer_format(warm_store, right_tokens):
    (warm_store / "kvoffload-format-99").touch()
    assert_serves_uncached(warm_store, right_tokens, "format 99")


def test_a_kind_of_cache_that_the_connector_does_not_know(warm_store, right_tokens):
    def new_kind():
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        FullAttentionManager.__name__ = "TreeAttentionManager"

    assert_serves_uncached(warm_store, right_tokens, "TreeAttentionManager", before=new_kind)


def test_a_prompt_that_may_have_to_run_whole(warm_store, right_tokens):
    arguments = {"enable_prefix_caching": False, "enable_chunked_prefill": False}
    assert_serves_uncached(warm_store, right_tokens, "chunked prefill", **arguments)
