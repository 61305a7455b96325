"""The stand-in driver is built once, also for engines that start side by side."""

import subprocess
import sys

from tests.rig.environment import ROOT

SIDE_BY_SIDE = """
import ctypes, sys
from concurrent.futures import ThreadPoolExecutor
from tests.simulated_gpu.device import built_driver

started = []
sys.addaudithook(lambda event, details: event == "subprocess.Popen" and started.append(details[0]))
with ThreadPoolExecutor(4) as pool:
    libraries = set(pool.map(lambda _: ctypes.CDLL(built_driver())._name, range(4)))
print(len(libraries), *started)
"""


def test_threads_that_ask_at_once_share_one_build():
    assert subprocess.check_output([sys.executable, "-c", SIDE_BY_SIDE], cwd=ROOT, text=True).split() == ["1", "cc"]
