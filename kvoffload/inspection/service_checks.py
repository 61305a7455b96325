"""What `doctor` finds out about a store's running services."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kvoffload.client.launcher import why_not_join
from kvoffload.errors import InputError
from kvoffload.inspection.check import Check
from kvoffload.inspection.services import RunningService, running_services
from kvoffload.service import addresses
from kvoffload.service.protocol import Greeting
from kvoffload.settings import Settings, resolve
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.key_file import read_keyring
from kvoffload.units import format_size

_MAKE_ALIKE = "give the service and its engines the same release, keys, shared tier and ttl"


def examine_services(root: Path) -> Iterator[Check]:
    with running_services(Layout(root)) as services:
        if not services:
            yield Check("service", "ok", "none is running; an engine starts its own unless kvoffload serve runs")
        yield from map(_service, services)
        if services and services[0].address is None:
            yield from _joining(services[0], services[1:], resolve({"store": root}))


def _service(service: RunningService) -> Check:
    facts, figures = [], {}
    if known := service.greeting or (service.record and service.record.service):
        facts.append(f"version {known.version}")
        figures["pid"] = known.pid
    if (record := service.record) and record.service:
        used, engines = record.used, record.service.engines
        facts.append(f"{format_size(used)} of {format_size(record.ram_size)} in RAM")
        facts.append(f"{engines} engine{'s' * (engines != 1)}")
        figures |= {"ram_bytes": used, "ram_size": record.ram_size, "engines": engines}
    if state := service.state():
        facts.append(f"{format_size(state.disk_size)} on disk" if state.disk_size else "no disk")
        facts += [f"mode {state.mode}"] * (state.mode != "on")
        figures |= {"ram_size": state.ram_size, "disk_size": state.disk_size}
    finding = f"{service.name} {service.failure or 'answers'}" + (f": {', '.join(facts)}" if facts else "")
    if service.is_silent:
        return Check("service", "failed", finding, "continue or restart it: its engines get no hits", figures)
    if service.failure:
        return Check("service", "warning", finding, "run doctor as its user, in its container", figures)
    return Check("service", "ok", finding, None, figures)


def _joining(node: RunningService, others: list[RunningService], values: Settings) -> Iterator[Check]:
    """Engines that cannot join `kvoffload serve` start a service of their own, which is how it shows."""
    for other in others:
        why = node.greeting and other.greeting and _difference(node.greeting, other.greeting, values)
        finding = f"engines have not joined kvoffload serve, and use {other.name}: {why or 'their log says why'}"
        yield Check("joining", "warning", finding, _MAKE_ALIKE)
    if node.greeting and not others:
        try:
            key_ids = list(read_keyring(values.encryption_key_file).ids)
        except InputError:
            return  # which is a finding of its own
        own = dataclasses.replace(values, shared=values.shared or node.greeting.shared)  # often an engine's argument
        if why := why_not_join(node.greeting, own, key_ids):
            finding = f"an engine with this command's release and settings would not join kvoffload serve: {why}"
            yield Check("joining", "warning", finding, _MAKE_ALIKE)


def _difference(node: Greeting, own: Greeting, values: Settings) -> str | None:
    """A service that engines started has their settings."""
    if node.version != own.version:
        return f"it runs kvoffload {node.version}, and they {own.version}"
    shared_mode = "on" if own.uploads else "read_only"
    settings = dataclasses.replace(values, shared=own.shared, ttl=own.ttl, shared_mode=shared_mode)
    return why_not_join(msgspec.structs.replace(node, version=addresses.version()), settings, own.key_ids)
