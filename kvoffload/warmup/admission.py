"""Which prompts `warm` may cache: none from before a purge, and none that may have lost a tenant's salt."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from kvoffload.errors import InputError
from kvoffload.format.header import label
from kvoffload.keys import tenant_digest
from kvoffload.maintenance.shared import inventory
from kvoffload.settings import Settings
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.live import all_usage
from kvoffload.tiers.records import Purges, Source, Tombstone
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.node import tier_of
from kvoffload.tiers.shared.tombstones import SharedTombstones
from kvoffload.units import NS_PER_SECOND
from kvoffload.warmup.engines import EngineError, Keying
from kvoffload.warmup.prompt import Prompt

_OBJECTS_SEARCHED = 10_000  # a tier that has more is taken to have tenants
_SECONDS_BETWEEN_READS = 1.0


class _Rules:
    """Tombstones that can cover a request. A purge by origin is of KV that a migration wrote, so it covers none."""

    def __init__(self, tombstones: Iterable[Tombstone]) -> None:
        self.tombstones = [it for it in tombstones if "origin" not in it.match]
        self.exact = Purges(self.tombstones)
        self.of_any_root = Purges(
            Tombstone({name: value for name, value in it.match.items() if name != "root"}, it.purged_at)
            for it in self.tombstones
        )


class Admission:
    """Judges prompts by a store and its shared tier, each of which may be unknown. It reads them only if it must."""

    def __init__(self, settings: Settings, store: Path | None, *, is_log: bool, public: bool, dry_run: bool) -> None:
        """With `is_log`, prompts without a time are old traffic too, and not what the user wants cached from now."""
        self.began_at = time.time()
        self._store, self._url = store, tier_of(replace(settings, store=store))
        self._is_log, self._is_public, self._is_dry = is_log, public, dry_run
        self._open, self._read_again_at = contextlib.ExitStack(), 0.0
        self._tombstones: dict[str, Tombstone] = {}
        self._for_dated = self._for_undated = _Rules(())

    def close(self) -> None:
        self._open.close()

    def check_log(self, prompt: Prompt, keying: Callable[[], Keying | None]) -> None:
        """Raise if a request is from a log, and nothing shows that it may be cached as it is."""
        if self._is_public and not prompt.cache_salt:
            return
        if not (self._store or self._url):
            if prompt.sent_at is not None and not self._is_dry and keying():
                raise InputError(
                    f"{prompt.where} is from a log, which may hold what was purged or belongs to a tenant: give the "
                    "server's --store or --shared to check that, or --public if anybody may hit its unsalted prompts"
                )
        elif self._is_logged(prompt) and not (prompt.cache_salt or prompt.salt_is_known) and self._has_tenants:
            raise InputError(
                f"{prompt.where} has no cache_salt, which its log may have lost, and this cache has tenants: give "
                "--salt or --field NAME=cache_salt, or --public if anybody may hit these prompts"
            )

    def is_purged(self, prompt: Prompt, keying: Callable[[], Keying | None], root: Callable[[], bytes | None]) -> bool:
        """Return whether a purge has come since the request. `root` gives its first block, and is seldom called."""
        if not (self._is_logged(prompt) or prompt.cache_salt):
            return False
        self._read_tombstones()
        rules = self._for_undated if prompt.sent_at is None else self._for_dated
        if not rules.tombstones or (found := keying()) is None:
            return False
        source = Source(
            namespace=found.namespace,
            root=b"",
            tenant=tenant_digest(prompt.cache_salt) if prompt.cache_salt else None,
            adapter=label(found.lora.name) if found.lora else None,
            adapter_digest=label(found.lora.digest) if found.lora else None,
            origin="engine",
            computed_at=int(max(0.0, prompt.sent_at or 0.0) * NS_PER_SECOND),
        )
        if not rules.of_any_root.cover(source):
            return False
        if rules.exact.cover(source) or (first := root()) is None:
            return True
        return rules.exact.cover(msgspec.structs.replace(source, root=first))

    def _is_logged(self, prompt: Prompt) -> bool:
        return self._is_log or prompt.sent_at is not None

    def _read_tombstones(self) -> None:
        if time.monotonic() < self._read_again_at:
            return
        found = self._catalog.records.tombstones.all() if self._catalog else {}
        if self._fleet:
            self._fleet.refresh_if_due()
            found |= self._fleet.tombstones
        if found != self._tombstones:
            fields = {"tenant", "root"} if self._is_log else {"tenant"}
            self._tombstones, self._for_dated = found, _Rules(found.values())
            self._for_undated = _Rules(it for it in found.values() if fields & it.match.keys())
        self._read_again_at = time.monotonic() + _SECONDS_BETWEEN_READS

    @functools.cached_property
    def _has_tenants(self) -> bool:
        self._read_tombstones()
        if any("tenant" in it.match for it in self._tombstones.values()):
            return True
        if self._catalog and any(row.tenant for row in all_usage(self._catalog)):
            return True
        if self._link is None:
            return False
        objects = list(itertools.islice(inventory.objects(self._link), _OBJECTS_SEARCHED + 1))
        packs = inventory.packs(inventory.read_heads(self._link, objects))
        return len(objects) > _OBJECTS_SEARCHED or any(entry.header.tenant for entry in packs)

    @functools.cached_property
    def _catalog(self) -> Catalog | None:
        if self._store and (layout := Layout(self._store)).holds_store():
            return self._open.enter_context(contextlib.closing(Catalog(layout, writable=False)))
        return None

    @functools.cached_property
    def _link(self) -> Link | None:
        try:
            return self._open.enter_context(inventory.connected(self._url)) if self._url else None
        except InputError as error:  # which would count as the fault of one prompt
            raise EngineError(f"the fleet's purges cannot be read: {error}") from None

    @functools.cached_property
    def _fleet(self) -> SharedTombstones | None:
        return SharedTombstones(self._link) if self._link else None
