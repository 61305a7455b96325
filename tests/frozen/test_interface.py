"""What programs, settings files and dashboards may rely on: the names that the manual shows."""

import dataclasses
import inspect
import re
import tempfile
from pathlib import Path

import pytest

import kvoffload
import kvoffload.warmup
import kvoffload_transformers
from kvoffload.service.fetch import Prefetch
from kvoffload.service.save_buffer import Buffer
from kvoffload.settings import Settings
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.load_handle import Load
from tests.docs.pages import ROOT
from tests.rig.service import NodeService

PINNED = Path(__file__).with_name("interface.txt")
# Handed out by the store, and never constructed by a caller.
RETURNED = {"Buffer": Buffer, "Chain": kvoffload.Chain, "Load": Load, "Prefetch": Prefetch}


def code_in(pages):
    """The code blocks of these pages, and what they have between backticks."""
    return "\n".join(code for page in pages for code in re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text()))


PYTHON_MANUAL = code_in(ROOT / f"docs/{page}.md" for page in ("python", "warmup", "transformers", "fingerprints"))


def shows(word):
    return re.search(rf"\b{word}\b", PYTHON_MANUAL)


def parameters(name, function):
    """A line for each, so that adding an optional one breaks nothing. `warm` has the command's options."""
    given = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    for position, it in enumerate(given):
        stars = {it.VAR_POSITIONAL: "*", it.VAR_KEYWORD: "**"}.get(it.kind, "")
        place = f" at {position}" if it.kind == it.POSITIONAL_OR_KEYWORD else ""
        if stars or it.default is it.empty or shows(it.name) or function is kvoffload.warmup.warm:
            yield f"{name}({stars}{it.name}{'' if it.default is it.empty else '=...'}){place}"
    yield f"{name} requires {[it.name for it in given if it.default is it.empty and 'VAR' not in it.kind.name]}"


def is_member_shown(owner, member):
    """The manual has a chain's members only as `chain.name`. A warm's events have the fields of its JSON."""
    if owner.startswith("kvoffload.warmup"):
        return shows(member)
    return re.search(rf"chain\.{member}\b" if owner == "Chain" else rf"\.{member}\b|`{member}[`(.]", PYTHON_MANUAL)


def members(name, kind):
    fields = getattr(kind, "__annotations__", {})
    for member in sorted({*vars(kind), *fields}):
        if not member.startswith("_") and is_member_shown(name, member):
            yield f"{name}.{member}"
            if callable(value := getattr(kind, member, None)) and member not in fields:
                yield from parameters(f"{name}.{member}", value)


def python_names():
    for module in (kvoffload, kvoffload.warmup, kvoffload_transformers):
        for short in filter(shows, module.__all__):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if inspect.isclass(value) and issubclass(value, Exception):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            elif callable(value) and short not in RETURNED:
                yield from members(name, value) if inspect.isclass(value) else ()
                yield from () if module is kvoffload.warmup and inspect.isclass(value) else parameters(name, value)
    for name, kind in RETURNED.items():
        yield from members(name, kind)
    yield from parameters("Counters.snapshot", Counters.snapshot)


def setting_names():
    return [f"setting {setting.name}" for setting in dataclasses.fields(Settings)]


def metric_names():
    from kvoffload.connector.metrics import FAMILIES, LEVELS, OTHER, TIMINGS
    from kvoffload_vllm.telemetry.prometheus import PREFIX

    for counters, family in (FAMILIES | {"*": OTHER}).items():
        yield f"metric {PREFIX}{family.metric}_total{{{family.label}}} counts {counters}.*"
        yield from (f"metric {PREFIX}{family.metric}_total{{{family.label}={it}}}" for it in family.starting_at_zero)
    yield from (f"metric {PREFIX}{name}{{{family.label}}}" for name, family in LEVELS.items())
    yield from (f"metric {PREFIX}{timing}_seconds" for timing in TIMINGS)


def service_metric_names():
    with tempfile.TemporaryDirectory() as folder, NodeService(folder, drives=folder, ram_size="2MiB") as service:
        gauges = re.findall(r"# TYPE (\w+) gauge", service.get("/metrics"))
    return [f"metric {name}{{store}}" for name in gauges]


def present():
    return {*python_names(), *setting_names(), *metric_names(), *service_metric_names()}


@pytest.mark.slow
def test_nothing_is_taken_away_and_what_is_added_is_pinned():
    pinned, now = set(PINNED.read_text().splitlines()), present()
    assert sorted(pinned - now) == [], "a released name is gone or has changed"
    assert sorted(now - pinned) == [], "add these: python -m tests.frozen.test_interface"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(present() | set(PINNED.read_text().splitlines()))))
