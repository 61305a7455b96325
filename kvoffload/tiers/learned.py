"""What a tier's policy has learned, kept in the store for the next process. It holds counts, and nothing of prompts."""

import contextlib
from pathlib import Path

import msgspec

from kvoffload.errors import DamageError
from kvoffload.policy.policy import Policy
from kvoffload.policy.reuse import Learned
from kvoffload.tiers.disk.layout import Layout, read_small_file
from kvoffload.units import MIB


class LearnedFile:
    def __init__(self, layout: Layout, policy: Policy) -> None:
        """The policy goes on from the file, or starts anew if that is lost."""
        self._layout, self._reuse, self._path = layout, policy.reuse, Path(layout.root, f"reuse-{policy.tier}.json")
        with contextlib.suppress(OSError, DamageError, ValueError, msgspec.MsgspecError, RecursionError):
            self._reuse.resume(msgspec.json.decode(read_small_file(self._path, MIB), type=Learned))
        self._plans = self._reuse.plans

    def write(self, *, is_last: bool) -> None:
        """Write what the policies have learned, if anything is new. Of several processes, the last to write wins."""
        if self._plans != self._reuse.plans or (is_last and self._reuse.observations):
            self._plans = self._reuse.plans
            self._layout.replace_file(self._path, self._reuse.learned(), durable=False)
