"""`scripts/gpu-check` must work on the day that a GPU is there."""

import subprocess

import pytest

from tests.rig.environment import ROOT


@pytest.mark.engine
def test_its_steps_run_without_one(tmp_path):
    done = subprocess.run([ROOT / "scripts/gpu-check", "--rehearse", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert "Agents: throughput beside OffloadingConnector" in done.stdout
    assert not list(tmp_path.glob("*.jsonl")), "a rehearsal's figures must not be published"
