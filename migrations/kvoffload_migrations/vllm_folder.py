"""A folder of vLLM's filesystem tier. Its files have no header and no checksum.

<root>/<model>_<digest>/config.json
<root>/<model>_<digest>_r<rank>/<hash[:3]>/<hash[3:5]>_g<group>/<hash>.bin
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from kvoffload.errors import DamageError, InputError
from kvoffload.tiers.disk.layout import read_small_file
from kvoffload.units import MIB

_FOLDER = re.compile(r"(.*_[0-9a-f]{12})(?:_r([0-9]+))?")
_GROUP_FOLDER = re.compile(r"[0-9a-f]{2}_g([0-9]+)")
_FILE = re.compile(r"[0-9a-f]+\.bin")

_Size = Annotated[int, Meta(ge=1, lt=2**31)]


class Group(msgspec.Struct, frozen=True):
    tokens_per_block: _Size
    layer_names: tuple[str, ...] = ()


class Config(msgspec.Struct, frozen=True):
    model_name: str
    tokens_per_hash: _Size
    blocks_per_file: _Size
    tp_size: _Size = 1
    pp_size: _Size = 1
    pcp_size: _Size = 1
    dcp_size: _Size = 1
    kv_cache_groups: tuple[Group, ...] = ()
    canonical_format: str | None = None


@dataclass(frozen=True)
class Folder:
    """The files of one model and engine configuration."""

    base: Path
    ranks: tuple[int, ...]
    config: Config | None  # None if it is missing or unreadable

    @property
    def model(self) -> str:
        return self.config.model_name if self.config else self.base.name.rpartition("_")[0]

    @property
    def obstacle(self) -> str | None:
        """Return why the folder cannot be imported into any namespace, if there is a reason."""
        if self.config is None:
            return f"{self.base / 'config.json'} is missing, damaged or from an unknown release"
        if max(self.config.pp_size, self.config.pcp_size, self.config.dcp_size) > 1:
            return "it was written with pipeline or context parallelism, whose rows kvoffload cannot take apart"
        if any(self.ranks):
            return "each rank wrote files of its own, and kvoffload reads only files that hold all ranks"
        return None

    def path(self, group: int, block_hash: bytes) -> str:
        name = block_hash.hex()
        return f"{self.base}_r0/{name[:3]}/{name[3:5]}_g{group}/{name}.bin"

    def count(self) -> tuple[int, int]:
        """Return the folder's blocks, each once however many ranks and groups it has, and its bytes."""
        files, size = Counter[tuple[int, str]](), 0
        for rank in self.ranks:
            for outer in entries_of(f"{self.base}_r{rank}"):
                for inner in entries_of(outer.path) if outer.is_dir() else ():
                    group = _GROUP_FOLDER.fullmatch(inner.name)
                    for file in entries_of(inner.path) if group and inner.is_dir() else ():
                        if group and _FILE.fullmatch(file.name) and (length := size_of(file)) is not None:
                            files[rank, group[1]] += 1
                            size += length
        return max(files.values(), default=0) * (self.config.blocks_per_file if self.config else 1), size


def find_folders(path: Path) -> list[Folder]:
    """Return the model folders under a tier's root, or the one that is given itself."""
    path = Path(os.path.abspath(path))
    if not path.is_dir():
        raise InputError(f"there is no folder {path}")
    own = _FOLDER.fullmatch(path.name)
    return _folders_in(path) or ([f for f in _folders_in(path.parent) if f.base.name == own[1]] if own else [])


def entries_of(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from entries
    except FileNotFoundError:
        return


def size_of(entry: os.DirEntry[str]) -> int | None:
    """Return a file's size, or None for anything else, or for one that its engine has just deleted."""
    try:
        return entry.stat().st_size if entry.is_file() else None
    except FileNotFoundError:
        return None


def _folders_in(root: Path) -> list[Folder]:
    ranks: dict[str, list[int]] = {}
    for entry in entries_of(root):
        if (match := _FOLDER.fullmatch(entry.name)) and entry.is_dir():
            ranks.setdefault(match[1], []).extend([int(match[2])] if match[2] else [])
    folders = (Folder(root / name, tuple(sorted(ranks[name])), _config(root / name)) for name in sorted(ranks))
    return [folder for folder in folders if folder.ranks or folder.config]


def _config(base: Path) -> Config | None:
    try:
        return msgspec.json.decode(read_small_file((base / "config.json").resolve(), MIB), type=Config)
    except (FileNotFoundError, DamageError, ValueError, msgspec.MsgspecError, RecursionError):
        return None
