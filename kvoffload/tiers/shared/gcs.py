"""The shared tier's objects in a bucket of Google Cloud Storage."""

from collections.abc import Mapping
from typing import ClassVar

from obstore.exceptions import BaseError
from obstore.store import GCSStore

from kvoffload.errors import InputError
from kvoffload.tiers.shared.bucket import RETRY_CONFIG, Bucket, root_under
from kvoffload.tiers.shared.storage import Operation


class Gcs(Bucket):
    PERMISSIONS: ClassVar[Mapping[Operation, str]] = {
        "create": "storage.objects.create",
        "read": "storage.objects.get",
        "list": "storage.objects.list",
        "delete": "storage.objects.delete",
    }
    CAUSES: ClassVar[Mapping[str, str]] = {
        "BadScheme": "the endpoint is not https; to allow that, set GOOGLE_ALLOW_HTTP=true",
        "/computeMetadata/": "no credentials were found, in the environment or from the instance",
    }

    def __init__(self, bucket: str, prefix: str) -> None:
        try:
            client = GCSStore(bucket, prefix=root_under(prefix), retry_config=RETRY_CONFIG)
        except (BaseError, ValueError, OSError):
            raise InputError(
                "the GOOGLE_* variables do not describe a client: one has a value that obstore cannot parse, or the "
                "credentials are not a readable key of a service account or a user"
            ) from None
        super().__init__(client)
