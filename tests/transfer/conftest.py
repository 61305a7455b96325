import pytest

from tests.simulated_gpu.device import SimulatedGpu, Traits


@pytest.fixture
def simulate(monkeypatch):
    """Gives a new simulated GPU with these traits, which copiers and `pin` use until the test ends."""
    yield lambda **traits: SimulatedGpu(Traits(**traits)).install(monkeypatch.setattr)
    SimulatedGpu()  # which drops what is still queued
