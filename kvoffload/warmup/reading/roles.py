"""`--field NAME=ROLE`: the user's word on which field of a record is which."""

from collections.abc import Iterable, Mapping
from typing import Any

from kvoffload.errors import InputError
from kvoffload.warmup.reading.fields import Fields, decoded, field_name, is_blank, kind_of, plain_name
from kvoffload.warmup.reading.labels import NAME_FIELDS, Seconds, epoch_seconds, number

_JOINED = ("system", "user")  # several fields may make up one of these
_CONTENT = ("prompt", "messages", "prompt_token_ids", "tools", "request")
_TIMES = {"time": 1, "seconds": 1, "milliseconds": 1000}  # with their units in a second
ROLES = (*_JOINED, *_CONTENT, *NAME_FIELDS, *_TIMES, "input_length", "hash_ids", "ignore")
_ALL_OTHERS = "*"
_ABSENT: Any = object()


class FieldRoles:
    """The roles that a user gave to fields. A name may be a path into an object, such as `metadata.tenant`."""

    def __init__(self, roles: Mapping[str, str] | None = None) -> None:
        self._names: dict[str, list[str]] = {}  # by role, in the order given
        for name, role in (roles or {}).items():
            if role not in ROLES:
                raise InputError(f"--field {name}={role}: give a field's name, and then one of {', '.join(ROLES)}")
            if not plain_name(name) and (name, role) != (_ALL_OTHERS, "ignore"):
                raise InputError(f"--field {name}={role} names no field")
            self._names.setdefault(role, []).append(name)
        for role, names in self._names.items():
            if len(names) > 1 and role not in (*_JOINED, "ignore"):
                raise InputError(f"--field gives the role {role} to both {names[0]} and {names[1]}")
        self._ignored = {plain_name(name) or name for name in self._names.get("ignore", ())}
        read = [name for role, names in self._names.items() if role != "ignore" for name in names]
        # The headings that a table has if it is the one that the user means, and all those that were named.
        self.read_columns = {plain_name(it) for path in read for it in (path, path.partition(".")[0])} - {""}
        self.columns = self.read_columns | self._ignored

    def name_of(self, role: str) -> str | None:
        return self._names.get(role, [None])[0]

    def ignores(self, name: str) -> bool:
        return name in self._ignored or _ALL_OTHERS in self._ignored

    def apply(self, record: Any) -> Any:
        """Return a record with each named field under the usual name for its role, and without those to ignore."""
        if not (self._names and isinstance(record, Mapping)):
            return record
        rest = dict(record)
        taken = {
            role: {name: value for name in names if (value := _take(rest, name)) is not _ABSENT}
            for role, names in self._names.items()
            if role != "ignore"
        }
        for name in self._names.get("ignore", ()):  # last, since a path above may lead through one
            _take(rest, name)
        # The user's turn comes last, since it follows any messages.
        for role, values in sorted(taken.items(), key=lambda it: it[0] == "user"):
            if values:
                _put(rest, role, values)
        return rest


NO_ROLES = FieldRoles()


def parse_field_flags(flags: Iterable[str] | None) -> dict[str, str]:
    roles: dict[str, str] = {}
    for flag in flags or ():
        name, equals, role = (word.strip() for word in flag.rpartition("="))
        if not equals:
            raise InputError(f"--field takes NAME=ROLE, such as question=user, and not {flag!r}")
        if roles.setdefault(name, role.lower()) != role.lower():
            raise InputError(f"--field gives {name} two roles")
    return roles


def _take(record: Fields, path: str) -> Any:
    """Remove a field and return its value. Objects on its path are copied, since they are the caller's."""
    if (key := _key(record, path)) is not None:
        return record.pop(key)
    for at in (at for at, letter in enumerate(path) if letter == "."):
        if (key := _key(record, path[:at])) is not None:
            inner = {} if is_blank(record[key]) else decoded(record[key], path[:at])
            if isinstance(inner, Mapping):
                record[key] = dict(inner)
                return _take(record[key], path[at + 1 :])
    return _ABSENT


def _key(record: Fields, name: str) -> str | None:
    if name in record:
        return name
    plain = plain_name(name)
    return next(
        (key for spell in (plain_name, field_name) for key in record if plain and spell(str(key)) == plain), None
    )


def _put(record: Fields, role: str, values: Fields) -> None:
    (name, value), *_ = values.items()
    if role in _JOINED:
        value = "\n\n".join(piece for it in values.items() for piece in _pieces(*it))
    if role == "user":
        if not value:
            raise InputError(f"its {name} is empty")
        earlier = next((it for key in ("messages", "conversations") if (it := _take(record, key)) is not _ABSENT), None)
        if not isinstance(earlier := [] if is_blank(earlier) else decoded(earlier, "messages"), list):
            raise InputError(f"its messages must be a list, not {kind_of(earlier)}")
        record["messages"] = [*earlier, {"role": "user", "content": value}]
    elif role in _TIMES:
        _take(record, "time")
        record["time"] = None if is_blank(value) else _seconds(name, value, role)
    elif not is_blank(own := _take(record, role)) and own is not _ABSENT and role in (*_JOINED, *_CONTENT):
        raise InputError(f"both its {role} and its {name} would be its {role}: add --field {role}=ignore")
    else:
        record[role] = "" if value is None and role in NAME_FIELDS else value


def _pieces(name: str, value: object) -> list[str]:
    pieces = value if isinstance(value, list) else [value]
    if any(isinstance(piece, dict | list) for piece in pieces):
        raise InputError(f"its {name} must be text: name a field within it as {name}.KEY, or give it the role messages")
    return [str(piece) for piece in pieces if not is_blank(piece)]


def _seconds(name: str, value: object, role: str) -> Seconds:
    if (found := epoch_seconds(value) if role == "time" else number(value)) is None:
        expected = "ISO 8601 or a count since 1970: a trace's own clock has the role seconds or milliseconds"
        raise InputError(f"its {name} is not {expected if role == 'time' else 'a number'}")
    return Seconds(found / _TIMES[role])
