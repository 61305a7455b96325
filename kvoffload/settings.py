"""The one definition of the settings, and how arguments, the environment and a store's own file combine."""

import contextlib
import difflib
import json
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kvoffload.errors import InputError, suggestion
from kvoffload.units import GIB, KIB, MIB, parse_duration, parse_size
from kvoffload.urls import parse_shared_url

SETTINGS_FILE = "kvoffload.toml"
# Version 0.1 kept these settings in a second file, which counts until a writer has merged it into the first.
SECOND_SETTINGS_FILE = "kvoffload-newer.toml"
_IN_SECOND_FILE = ("encryption_key_file", "audit", "load", "eviction", "disk_writes_per_day", "save_generated")
ENV_PREFIX = "KVOFFLOAD_"
MODES = ("on", "read_only", "off")  # from the most lenient to the strictest

_LEAST_WRITE_BUDGET = 10**12  # of the default
_MAX_FILE_BYTES, _MAX_MEMORY_BYTES = MIB, 2**50
_MAX_LINE_LENGTH, _MAX_SETTINGS_LENGTH = 4200, 32 * KIB  # besides comments: tomllib is quadratic in a dotted key
_MAX_LIST_LINES = 256
_KEYS = re.compile(r"((0x)?[0-9a-fA-F]{32,}+[\s,;]*+)++|[A-Za-z0-9+/]{43}=")
_DRIVES_EXAMPLE = '"/mnt/nvme0,/mnt/nvme1" or ["/mnt/nvme0", "/mnt/nvme1"]'
_TRUTH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}


def parse_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise InputError(f"{value!r} is not a path")
    if "://" in str(value):
        raise InputError("a URL is not a local folder")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _store_folder(value: object) -> Path:
    """Refuse a list of folders, as other caches take for several disks, which would become one odd folder."""
    path = parse_path(value)
    if re.search(r",\s*(~|\.{0,2})/", str(value)) and not os.path.isdir(path):
        raise InputError(
            f"{str(value)!r} lists several folders, and a store is one: name one as store, and the list as drives"
        )
    return path


def _drives(value: object) -> tuple[Path, ...]:
    """Take a list, or text with commas or line breaks between the folders, as variables and flags have it."""
    if isinstance(value, str):
        text = value.strip()
        text = text[1:-1] if (text[:1], text[-1:]) == ("[", "]") else text
        value = [word for it in re.split(r"[,\n]", text) if (word := it.strip().strip("\"'"))]
        if "{" in text:
            raise InputError(f"{text!r} is a pattern: name each folder, as in {_DRIVES_EXAMPLE}")
    if not isinstance(value := [value] if isinstance(value, os.PathLike) else value, list | tuple):
        raise InputError(f"{value!r} is not a list of folders, such as {_DRIVES_EXAMPLE}")
    paths = tuple(map(_drive, value))
    if repeated := [path for place, path in enumerate(paths) if path in paths[:place]]:
        raise InputError(f"{repeated[0]} is listed twice")
    if len(json.dumps(paths, default=str, ensure_ascii=False)) > _MAX_LINE_LENGTH - len("drives = "):
        raise InputError(f"the list is longer than the {_MAX_LINE_LENGTH:,} characters that a setting may have")
    return paths


def _drive(value: object) -> Path:
    """Refuse what is likely to be a slip, since a missing folder is made."""
    path, text = parse_path(value), str(value)
    if not text.isprintable():
        raise InputError(f"{text!r} has a character that cannot be seen")
    if re.search(r"[,;:\s](~|\.{0,2})/", text):
        raise InputError(f"{text!r} looks like several folders: list them as in {_DRIVES_EXAMPLE}")
    if re.search(r"[*?{\[$]", text):
        raise InputError(f"{text!r} is a pattern or a variable: name each folder, as in {_DRIVES_EXAMPLE}")
    if isinstance(value, str) and not (text.startswith(("/", "~/")) and text == text.strip()):
        raise InputError(f"{text!r} is not an absolute path, such as /mnt/nvme0")
    return path


def _key_file(value: object) -> Path:
    """The value is not quoted if it may be a key."""
    if not isinstance(value, str | os.PathLike) or _KEYS.fullmatch(str(value).strip()):
        raise InputError("give the path of a file that holds the key, and never the key itself")
    return parse_path(value)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{value!r} is not text")
    return value


def parse_flag(value: object) -> bool:
    if (flag := _TRUTH.get(str(value).strip().lower())) is None:
        raise InputError(f"{value!r} is neither true nor false")
    return flag


def _choice(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        # YAML turns a bare on or off into a boolean before we see it.
        word = ("on" if value else "off") if isinstance(value, bool) else str(value).strip().lower().replace("-", "_")
        if word not in choices:
            raise InputError(f"{value!r} is not one of {', '.join(choices)}")
        return word

    return parse


def _size_of_at_least(minimum: str, *, or_zero: bool = False) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if (size := parse_size(value)) < parse_size(minimum) and not (or_zero and size == 0):
            raise InputError(f'{value!r} is less than {minimum} (a number without a unit counts bytes: write "20GiB")')
        return size

    return parse


def _memory_size(minimum: str, *, or_zero: bool = False) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if (size := _size_of_at_least(minimum, or_zero=or_zero)(value)) > _MAX_MEMORY_BYTES:
            raise InputError(f"{value!r} is more than 1PiB, which no machine's memory holds")
        return size

    return parse


def _write_budget(value: object) -> int | None:
    return None if str(value).strip().lower() == "unlimited" else _size_of_at_least("1MiB")(value)


def _timeout(value: object) -> float:
    if (seconds := parse_duration(value)) == 0:
        raise InputError("it must be longer than zero")
    return seconds


def parse_share(value: object) -> float:
    match = re.fullmatch(r"([0-9]++(?:\.[0-9]++)?|\.[0-9]++)\s*+(%?)", str(value).strip())
    if not match or not 0 < (share := float(match[1]) / (100 if match[2] else 1)) <= 1:
        raise InputError(f"{value!r} is not a share: write a fraction such as 0.25, or 25%")
    return share


def _share_or_none(value: object) -> float:
    text = f"{value:.12f}" if isinstance(value, float) else str(value).strip().lower()
    return 0.0 if re.fullmatch(r"(0++(\.0++)?|\.0++)\s*+%?|off|false", text) else parse_share(text)


def _about(parse: Callable[[object], object], meaning: str) -> dict[str, object]:
    return {"parse": parse, "meaning": meaning}


@dataclass(frozen=True)
class Settings:
    store: Path | None = field(default=None, metadata=_about(_store_folder, "the store's folder"))
    disk_size: int = field(
        default=100 * GIB,
        metadata=_about(_size_of_at_least("1MiB", or_zero=True), "the most the store may allocate; 0 is RAM only"),
    )
    drives: tuple[Path, ...] = field(
        default=(), metadata=_about(_drives, "folders on several drives, over which packs are spread")
    )
    min_free: int | None = field(default=None, metadata=_about(parse_size, "space to leave free on the filesystem"))
    ram_size: int = field(
        default=GIB,
        metadata=_about(_memory_size("128KiB", or_zero=True), "the RAM tier, over all ranks of an engine"),
    )
    staging_size: int = field(default=GIB, metadata=_about(_memory_size("1MiB"), "RAM for saves and loads under way"))
    shared: str | None = field(default=None, metadata=_about(parse_shared_url, "the URL of the shared tier"))
    shared_mode: str = field(default="on", metadata=_about(_choice(*MODES[:2]), "on, or read_only to upload nothing"))
    compression: str = field(default="auto", metadata=_about(_choice("auto", "zstd", "off"), "when to compress packs"))
    mode: str = field(default="on", metadata=_about(_choice(*MODES), "on, read_only or off; the strictest given wins"))
    keep_tokens: bool = field(default=False, metadata=_about(parse_flag, "store the token ids of unsalted prompts"))
    weights_id: str | None = field(default=None, metadata=_about(_text, "vouches for the identity of the weights"))
    load_timeout: float = field(default=10.0, metadata=_about(_timeout, "seconds after which a load is a miss"))
    ttl: float = field(default=0.0, metadata=_about(parse_duration, "how long an unused block is kept; 0 is for ever"))
    tenant_share: float = field(
        default=1.0, metadata=_about(parse_share, "the most of each tier that one salt may take")
    )
    load: str = field(
        default="auto", metadata=_about(_choice("auto", "always"), "auto declines loads that are slower than computing")
    )
    audit: float = field(
        default=0.01, metadata=_about(_share_or_none, "the share of hits that are computed and compared")
    )
    eviction: str = field(
        default="auto", metadata=_about(_choice("auto", "lru"), "auto evicts by the reuse that it learns to expect")
    )
    disk_writes_per_day: int | None = field(
        default=None, metadata=_about(_write_budget, "the most that saves write to the disk in a day")
    )
    save_generated: bool = field(default=True, metadata=_about(parse_flag, "false saves the KV of prompts only"))
    persist_weight_versions: bool = field(
        default=False, metadata=_about(parse_flag, "write the KV of updated weights to the disk and the shared tier")
    )
    encryption_key_file: Path | None = field(
        default=None, metadata=_about(_key_file, "a file of keys: the first encrypts, and all decrypt")
    )


MEANINGS: dict[str, str] = {setting.name: setting.metadata["meaning"] for setting in fields(Settings)}
_PARSERS = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}


def parse_values(values: Mapping[str, object], origin: str = "") -> dict[str, Any]:
    """Checks names and values. None counts as not given."""
    where = f"{origin}: " if origin else ""
    parsed = {}
    for name, value in values.items():
        if name not in _PARSERS:
            raise InputError(f"{where}unknown setting {name!r}: {suggestion(str(name), _PARSERS)}")
        try:
            if value is not None:
                parsed[name] = _PARSERS[name](value)
        except InputError as error:
            raise InputError(f"{where}{name}: {error}") from None
    return parsed


def environment_values() -> dict[str, Any]:
    values: dict[str, Any] = {}
    for variable, value in os.environ.items():
        name = variable.removeprefix(ENV_PREFIX).lower()
        if variable == f"{ENV_PREFIX}ENCRYPTION_KEY_FILE" and not value.strip():  # as from a template that failed
            raise InputError(f"{variable} is blank: name the file of keys, or unset the variable to store plain KV")
        # Kubernetes sets KVOFFLOAD_SERVICE_HOST and the like for such a service, so only near misses are errors.
        if variable.startswith(ENV_PREFIX) and value and difflib.get_close_matches(name, _PARSERS, cutoff=0.8):
            values |= parse_values({name: value}, variable)
    return values


def file_values(store: Path) -> dict[str, Any]:
    """The store's lasting settings. The second file is read first, so that a merge meanwhile hides none of them."""
    second = _lasting_values(_second_file_values(store), str(store / SECOND_SETTINGS_FILE))
    return second | _lasting_values(_read_toml(store / SETTINGS_FILE), str(store / SETTINGS_FILE))


def _second_file_values(store: Path) -> dict[str, Any]:
    return {name: it for name, it in _read_toml(store / SECOND_SETTINGS_FILE).items() if name in _IN_SECOND_FILE}


def _read_toml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    lengths = [len(line) for line in text.split("\n") if not line.lstrip().startswith("#")]
    if max(lengths, default=0) > _MAX_LINE_LENGTH or sum(lengths) > _MAX_SETTINGS_LENGTH:
        raise InputError(f"{path} is too long: a setting has at most {_MAX_LINE_LENGTH:,} characters, and all 32KiB")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        unseen = ", with plain spaces where it has no-break ones" if "\xa0" in text else ""
        raise InputError(f'{path}: {error}; settings are written like disk_size = "200GiB"{unseen}') from None


def _lasting_values(values: Mapping[str, object], origin: str) -> dict[str, Any]:
    if (parsed := parse_values(values, origin)).get("disk_size") == 0:
        raise InputError(
            f"{origin}{': ' if origin else ''}disk_size: 0 means RAM only, and is for one process, not for a store: "
            f"give it to the engine, or set {ENV_PREFIX}DISK_SIZE there"
        )
    return parsed


def check_tiers(settings: Settings) -> None:
    """Raises unless the settings give a process somewhere to keep blocks."""
    if settings.store is None and settings.disk_size:
        raise InputError(f"no store was given: name its folder, set {ENV_PREFIX}STORE, or set disk_size=0 for RAM only")
    if not (settings.disk_size or settings.ram_size):
        raise InputError("disk_size and ram_size are both 0, so there is nowhere to keep blocks")
    if settings.store is None and settings.shared:
        raise InputError("shared needs a store, also with disk_size=0: the fleet's purges are kept in its folder")


def tier_options(settings: Settings) -> str:
    """The options by which a command names these settings' store and shared tier."""
    places = {"--store": settings.store, "--shared": settings.shared}
    return " ".join(f"{option} {shlex.quote(str(place))}" for option, place in places.items() if place)


def resolve(arguments: Mapping[str, object]) -> Settings:
    """The settings in force, given these arguments."""
    return combine(layers(arguments))[0]


def layers(arguments: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    """What each origin gives, from the weakest to the strongest."""
    given = {"environment": environment_values(), "argument": parse_values(arguments)}
    store = (given["environment"] | given["argument"]).get("store")
    return {"file": file_values(store) if store else {}, **given}


def combine(given: Mapping[str, Mapping[str, Any]]) -> tuple[Settings, dict[str, str]]:
    """The settings that `layers` add up to, and the origin of each."""
    values: dict[str, Any] = {}
    origins = dict.fromkeys(_PARSERS, "default")
    for origin, layer in given.items():
        for name, value in layer.items():
            if name != "mode" or MODES.index(value) >= MODES.index(values.get("mode", "on")):
                values[name], origins[name] = value, origin
    values.setdefault("disk_writes_per_day", max(2 * values.get("disk_size", Settings.disk_size), _LEAST_WRITE_BUDGET))
    return Settings(**values), origins


def edited_file(store: Path, changes: Mapping[str, object]) -> str | None:
    """The store's file with these changes and with what the second file adds, or None if that changes nothing."""
    _lasting_values(changes, "")
    before = _read_text(store / SETTINGS_FILE)
    if added := _second_file_values(store):
        added = {name: added[name] for name in sorted(added.keys() - _read_toml(store / SETTINGS_FILE).keys())}
    after = _edited(before, {**added, **changes})
    return None if after == before else after


def _edited(text: str, changes: Mapping[str, object]) -> str:
    """The text with these settings assigned, or removed for None. Other lines and comments stay."""
    lines = text.splitlines()
    for name, value in changes.items():
        assignment = re.compile(rf"""\s*["']?{name}["']?\s*=""")
        place = next((number for number, line in enumerate(lines) if assignment.match(line)), len(lines))
        literal = json.dumps(value, default=str, ensure_ascii=False)
        lines[place : _end_of_assignment(lines, place)] = [] if value is None else [f"{name} = {literal}"]
    return "".join(f"{line}\n" for line in lines)


def _end_of_assignment(lines: list[str], start: int) -> int:
    """Return the line after an assignment, whose list may take several. A malformed one is taken to have one line."""
    for end in range(start + 1, min(len(lines), start + _MAX_LIST_LINES) + 1):
        if len(text := "\n".join(lines[start:end])) > _MAX_SETTINGS_LENGTH or len(lines[end - 1]) > _MAX_LINE_LENGTH:
            break
        with contextlib.suppress(ValueError, RecursionError):
            tomllib.loads(text)
            return end
    return start + 1


def _read_text(path: Path) -> str:
    try:
        # Opened without blocking, so that a pipe in its place cannot hang us.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            data = file.read(_MAX_FILE_BYTES + 1) or b""
    except (FileNotFoundError, NotADirectoryError):
        return ""
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than 1MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
