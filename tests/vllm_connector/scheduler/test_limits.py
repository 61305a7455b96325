"""The connector's arithmetic, with no engine."""

import pytest

from kvoffload import InputError
from kvoffload.units import GIB, MIB
from kvoffload_vllm.groups import Group
from kvoffload_vllm.scheduler import cost_model
from kvoffload_vllm.startup import check_memory, memory_limit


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


def test_slow_loads_in_a_row_are_declined_but_for_a_trial_now_and_then():
    now = 0.0
    loads = cost_model.CostModel(lambda: now)
    loads.computed(1000, 1.0)
    for seconds in (3, 3, 1.1, 3, 3):
        loads.load_ended(1000, seconds, timed_out=False)
        assert not loads.declines()
    loads.load_ended(1000, 3, timed_out=False)
    assert loads.declines()
    now += cost_model.TRIAL_SECONDS
    assert not loads.declines()
    loads.load_began()
    assert loads.declines()
    loads.load_ended(1000, 0.1, timed_out=False)
    assert not loads.declines()


def test_before_any_prefill_is_measured_only_timeouts_are_slow():
    loads = cost_model.CostModel()
    loads.computed(3, 0.001)
    for timed_out in (False, True):
        for _ in range(cost_model.SLOW_LOADS_TO_DECLINE):
            loads.load_ended(1000, 9, timed_out)
        assert loads.declines() == timed_out
