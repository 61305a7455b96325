"""The URL of a shared tier, checked and in its one spelling. No message quotes it, since it may hold a credential."""

import ipaddress
import os
import re

from kvoffload.errors import InputError

# By scheme: what follows it, and where its credentials and endpoint go.
_BUCKETS = {"s3": ("bucket", "AWS_*"), "az": ("container", "AZURE_*"), "gs": ("bucket", "GOOGLE_*")}
_SERVERS = {"valkey": "valkey", "redis": "valkey", "valkeys": "valkeys", "rediss": "valkeys"}
_VALKEY_PORT = 6379
_PREFIX = r"(?P<prefix>(/(?!\.\.?(/|$))[\w.=+!-]+)*)/?"
_CHARACTERS = "with letters, digits and . _ - = + ! between single slashes"


def parse_shared_url(value: object) -> str:
    scheme, _, place = str(value).strip().partition("://")
    if (scheme := scheme.lower()) == "file" and place.startswith("/") and "\0" not in place:
        return f"file://{os.path.normpath(place)}"
    if scheme in _BUCKETS:
        return _bucket_url(scheme, place)
    if scheme in _SERVERS:
        return _server_url(scheme, place)
    raise InputError(
        "write s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, valkey://host:port/prefix "
        "(valkeys:// for TLS), or file:///absolute/path for a shared filesystem"
    )


def _bucket_url(scheme: str, place: str) -> str:
    noun, variables = _BUCKETS[scheme]
    if re.search(r"[@?:]", place):
        raise InputError(f"the URL takes no credentials, endpoint or options: set them in the {variables} variables")
    if not re.fullmatch(rf"[\w.-]+{_PREFIX}", place, re.ASCII):
        raise InputError(f"write {scheme}://{noun}/prefix {_CHARACTERS}")
    return f"{scheme}://{place.rstrip('/')}"


def _server_url(scheme: str, place: str) -> str:
    if re.search(r"[@?]", place):
        raise InputError("the URL takes no credentials or options: set VALKEY_USERNAME and VALKEY_PASSWORD")
    if "," in place:
        raise InputError("name one node of the cluster: the others are found through it")
    match = re.fullmatch(rf"(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{{1,5}}))?{_PREFIX}", place, re.ASCII)
    if not match or not 0 < (port := int(match["port"] or _VALKEY_PORT)) < 65536:
        raise InputError(f"write {scheme}://host:port/prefix {_CHARACTERS}")
    try:
        if match["host"].startswith("["):
            ipaddress.IPv6Address(match["host"][1:-1])
    except ValueError:
        raise InputError("what stands between the brackets is not an IPv6 address") from None
    if re.match(r"/[0-9]+(/|$)", match["prefix"]):
        raise InputError("the path is a prefix for keys, such as /kv, and not a database's number: database 0 is used")
    return f"{_SERVERS[scheme]}://{match['host'].lower()}:{port}{match['prefix']}"
