"""The shared tier's objects in a container of Azure Blob Storage."""

import os
from collections.abc import Mapping
from typing import ClassVar

from obstore.exceptions import BaseError
from obstore.store import AzureStore

from kvoffload.errors import InputError
from kvoffload.tiers.shared.bucket import RETRY_CONFIG, Bucket, root_under
from kvoffload.tiers.shared.storage import Operation

_BLOBS = "Microsoft.Storage/storageAccounts/blobServices/containers/blobs"


class Azure(Bucket):
    PERMISSIONS: ClassVar[Mapping[Operation, str]] = {
        "create": f"{_BLOBS}/write, or w in a SAS",
        "read": f"{_BLOBS}/read, or r in a SAS",
        "list": f"{_BLOBS}/read, or l in a SAS",
        "delete": f"{_BLOBS}/delete, or d in a SAS",
    }
    CAUSES: ClassVar[Mapping[str, str]] = {
        "BadScheme": "the endpoint is not https; to allow that, set AZURE_ALLOW_HTTP=true",
        "api-version=2019-08-01": "no credentials were found, in the environment or from a managed identity",
    }

    def __init__(self, container: str, prefix: str) -> None:
        try:
            client = AzureStore(container, prefix=root_under(prefix), retry_config=RETRY_CONFIG)
        except (BaseError, ValueError):
            cause = "one has a value that obstore cannot parse"
            if not os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"):
                cause = "AZURE_STORAGE_ACCOUNT_NAME is missing (a connection string is not read)"
            raise InputError(f"the AZURE_* variables do not describe a storage account: {cause}") from None
        super().__init__(client)
