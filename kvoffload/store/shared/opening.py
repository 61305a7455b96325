"""Chooses the kind of storage by the shared tier's URL."""

from pathlib import Path

from kvoffload.errors import InputError
from kvoffload.store.shared.storage import Storage


def open_storage(url: str, *, create: bool = False, mount: str | None = None) -> Storage:
    """`url` is a checked `shared` setting. Nothing is requested yet.

    With `create`, a missing folder will be made, unless its filesystem was seen at `mount` and is not there now.
    """
    scheme, _, place = url.partition("://")
    if scheme == "file":
        from kvoffload.store.shared.folder import Folder

        return Folder(Path(place), create=create, mount=mount)
    try:
        from kvoffload.store.shared.bucket import Bucket
    except ModuleNotFoundError:
        raise InputError("an s3:// tier needs obstore: pip install 'kvoffload[s3]'") from None
    bucket, _, prefix = place.partition("/")
    return Bucket(bucket, prefix)
