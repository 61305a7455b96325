"""The connector's arithmetic, with no engine."""

from types import SimpleNamespace

import pytest

from kvoffload import InputError
from kvoffload.connector.startup import check_memory, memory_limit
from kvoffload.units import GIB, MIB
from kvoffload_vllm import startup
from kvoffload_vllm.groups import Group
from kvoffload_vllm.scheduler.checkpoints import checkpoint_runs


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": 64 * MIB}),
        ("0::/pod/engine\n", {"pod/memory.max": 64 * MIB, "pod/engine/memory.max": "max"}),
        ("4:cpu:/x\n3:memory:/docker/1\n", {"memory/memory.limit_in_bytes": 64 * MIB, "cpu/x/memory.max": MIB}),
    ],
)
def test_the_memory_limit_is_the_lowest_over_the_control_group_and_its_parents(tmp_path, membership, files):
    machine = memory_limit(tmp_path)
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}".strip() + "\n")
    assert memory_limit(tmp_path) == 64 * MIB < machine


def test_ram_and_staging_must_fit_together():
    check_memory(4 * GIB, 2 * GIB, 8 * GIB)
    with pytest.raises(InputError, match=r"7.* for its RAM tier and 2.* for staging, but memory is limited to 8"):
        check_memory(7 * GIB, 2 * GIB, 8 * GIB)


def test_the_second_engine_of_a_dense_model_counts_the_first(tmp_path):
    from vllm.config import ParallelConfig

    parallel = ParallelConfig(data_parallel_size=2, data_parallel_size_local=2)
    parallel.data_parallel_rank_local = 1
    parallel.reconfigure_for_independent_dp_rank()
    config = SimpleNamespace(parallel_config=parallel, instance_id="engine")
    with pytest.raises(InputError, match="in each of 2 data-parallel engines, but memory is limited"):
        startup.open_store({"store": tmp_path, "ram_size": memory_limit() * 6 // 10}, config, None)


@pytest.mark.parametrize(
    ("reach", "window", "positions"),
    [
        (None, None, [4, 5, 6, 7, 8, 9, 10, 11]),
        (65, 2, [4, 5, 6, 7, 8, 9, 10, 11]),
        (17, 1, [6, 7, 10, 11]),
        (1, 1, [7, 11]),
    ],
)
def test_a_stored_block_keeps_the_engine_blocks_that_a_hit_can_reach(reach, window, positions):
    group = Group(0, "sliding", engine_tokens=16, span=4, reach=reach)
    assert (group.window, list(group.positions(1, 3))) == (window, positions)


@pytest.mark.parametrize(
    ("tokens", "branches", "runs"),
    [
        (1000, [], [(0, None)]),
        (8192, [], [(0, 64), (191, 256), (430, None)]),
        (8192, [0, 100, 300], [(0, 100), (191, 300), (430, None)]),
        (8192, [440], [(0, 64), (191, 256), (375, None)]),
    ],
)
def test_checkpoints_of_a_window_of_1024_tokens(tokens, branches, runs):
    assert checkpoint_runs(64, 16, tokens, branches) == runs
