"""What a store's encryption means for one process: what it may serve, and what it may add."""

import contextlib
import functools

from kvoffload import settings
from kvoffload.errors import DamageError, InputError
from kvoffload.format.header import Header
from kvoffload.format.keyring import Keyring
from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.files import PackFiles
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.key_file import configured_keyring

_COUNTER = "errors.encryption_key"


class Encryption:
    def __init__(self, layout: Layout, files: PackFiles) -> None:
        self._layout, self._files = layout, files

    @functools.cached_property
    def keyring(self) -> Keyring:
        """The process's keys. An engine sets them, and a command reads them only once it needs one."""
        return configured_keyring(self._layout.root)

    def is_locked(self) -> bool:
        """Return whether the store is encrypted and this process has no key, so that it must add nothing."""
        return self._layout.is_encrypted() and not self.keyring

    def require_key(self) -> None:
        if self.is_locked():
            raise InputError(
                f"the store at {self._layout.root} is encrypted: set {settings.ENV_PREFIX}ENCRYPTION_KEY_FILE, or "
                "name the file with `kvoffload config encryption_key_file=PATH`"
            )

    def start(self, counters: Counters, *, saves: bool) -> None:
        """For an engine: make the store an encrypted one if it `saves` there, or say that its key is missing."""
        if self.keyring and saves:
            with contextlib.suppress(OSError):  # then the first commit does
                self._layout.mark_encrypted()
        elif self.is_locked():
            why = f"the store at {self._layout.root} is encrypted and encryption_key_file is not set"
            counters.warn_once(_COUNTER, f"{why}, so its KV misses and nothing is saved")

    def admit(self) -> None:
        """Raise unless this process may add packs. Under the write lock, that shuts out all that have no key."""
        self.require_key()
        if self.keyring:
            self._layout.mark_encrypted()

    def refuses(self, header: Header, counters: Counters) -> bool:
        """Return whether this process must not serve the pack, and say why the first time."""
        if self.keyring.can_read(header):
            return False
        remedy = "" if header.key_id else ": `kvoffload migrate encrypt` vouches for it and converts it"
        why = self.keyring.mismatch(header.key_id)
        counters.warn_once(_COUNTER, f"KV in {self._layout.root} misses, since it is {why}{remedy}")
        return True

    def hides(self, header: Header) -> bool:
        """Return whether the store's engines miss the pack. A command with no key assumes that they have theirs."""
        if self.keyring:
            return not self.keyring.can_read(header)
        return header.key_id is None and self._layout.is_encrypted()

    def kept_tokens(self, header: Header, keyring: Keyring | None = None) -> bytes:
        """Return the pack's token ids, or nothing if it has none or they need another key. Damage raises."""
        if not header.has_tokens:
            return b""
        keyring = self.keyring if keyring is None else keyring
        if not keyring.can_read(header):
            return b""
        on_disk, stored, _, _ = self._files.read_head(header.id)
        if on_disk != header:
            raise DamageError("its header differs from the index")
        return keyring.tokens(header, stored)
