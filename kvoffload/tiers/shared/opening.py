"""Chooses the kind of storage by the shared tier's URL."""

import importlib
from pathlib import Path

from kvoffload.errors import InputError
from kvoffload.tiers.shared.storage import Storage

# By scheme: the module, which is also the name of its extra, the class, and the client that it needs.
_KINDS = {
    "s3": ("s3", "S3", "obstore"),
    "az": ("azure", "Azure", "obstore"),
    "gs": ("gcs", "Gcs", "obstore"),
    "valkey": ("valkey", "Valkey", "valkey-glide-sync"),
    "valkeys": ("valkey", "Valkey", "valkey-glide-sync"),
}


def open_storage(url: str, *, create: bool = False, mount: str | None = None) -> Storage:
    """Return the storage for a checked `shared` setting. Nothing is requested yet.

    With `create`, a missing folder will be made, unless its filesystem was seen at `mount` and is not there now.
    """
    scheme, _, place = url.partition("://")
    if scheme == "file":
        from kvoffload.tiers.shared.folder import Folder

        return Folder(Path(place), create=create, mount=mount)
    module, name, client = _KINDS[scheme]
    try:
        kind = getattr(importlib.import_module(f"kvoffload.tiers.shared.{module}"), name)
    except ModuleNotFoundError:
        raise InputError(f"a tier at {scheme}:// needs {client}: pip install 'kvoffload[{module}]'") from None
    bucket, _, prefix = place.partition("/")
    storage: Storage = kind(f"{scheme}://{bucket}" if module == "valkey" else bucket, prefix)
    return storage
