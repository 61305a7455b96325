"""What S3, Azure and Google Cloud Storage have in common through obstore, which reads their variables itself."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError
from obstore.store import AzureStore, GCSStore, S3Store

from kvoffload.tiers.shared.storage import ROOT, DeniedError, Hazard, Listed, SharedError, Slice, Storage

if TYPE_CHECKING:
    from obstore import PutResult
    from obstore.store import RetryConfig

RETRIES = 4
# By default it would go on for three minutes, long after anyone wants the answer.
RETRY_CONFIG: "RetryConfig" = {
    "max_retries": RETRIES,
    "retry_timeout": timedelta(seconds=10),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=1)},
}
_STATUS = re.compile(r"status code: ([0-9]{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,64})</Code>")
_CAUSES = {
    "ConnectionRefused": "the connection was refused",
    "dns error": "the endpoint's name does not resolve",
    "InvalidCertificate": "the endpoint's certificate is not trusted",
    "TimedOut": "the request timed out",
}
_DENIED = re.compile(r"AccessDenied|Authorization(Permission|ResourceType|Service)Mismatch|DeleteFailed")

_client_pid: int | None = None


class Bucket(Storage):
    CAUSES: ClassVar[Mapping[str, str]]  # what to say, by a piece of obstore's message

    def __init__(self, client: S3Store | AzureStore | GCSStore) -> None:
        self._client, self._keeps_versions = client, False

    def read(self, name: str, start: int, stop: int) -> Slice | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            try:
                response = self._client.get(name, options={"range": (start, stop)})
            except GenericError as error:
                # It may end before `start`. Azurite then sends an empty range, and the others 416.
                is_about_range = status_of(error) == "416" or (not status_of(error) and "Range" in str(error))
                if not is_about_range or (size := self._client.head(name)["size"]) > start:
                    raise
                return Slice(memoryview(b""), size)
            size = response.meta["size"]
            return Slice(memoryview(response.bytes()), size)
        return None

    def create(self, name: str, data: bytes) -> bool:
        with self._explained():
            try:
                self._put_if_absent(name, data)
            except AlreadyExistsError:
                return False
        return True

    def replace(self, name: str, data: bytes) -> None:
        with self._explained():
            self._note_version(self._client.put(name, data, use_multipart=False))

    def delete(self, names: Sequence[str]) -> None:
        if names:
            with self._explained():
                try:
                    self._client.delete(list(names))
                except FileNotFoundError:  # unlike S3, the other two stop at the first object that is gone
                    for name in names if len(names) > 1 else ():
                        self.delete([name])

    def list(self, folder: str) -> Iterator[Listed]:
        with self._explained():
            for page in self._client.list(folder, chunk_size=1000):
                yield from (Listed(item["path"], item["size"], item["last_modified"].timestamp()) for item in page)

    def sync(self) -> None:
        """A bucket answers a write only once it is durable."""

    def hazards(self) -> Sequence[Hazard]:
        """As far as the last write has shown."""
        finding = "it keeps old versions of objects, so purged KV stays in it"
        return [Hazard(finding, "turn versioning off, and delete the old versions")] * self._keeps_versions

    def _put_if_absent(self, name: str, data: bytes) -> None:
        self._note_version(self._client.put(name, data, mode="create"))

    def _note_version(self, result: "PutResult") -> None:
        """Google numbers every object, and the other two only where old versions are kept."""
        self._keeps_versions = result["version"] not in (None, "null") and not isinstance(self._client, GCSStore)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """obstore's messages quote the URL and the response, which may hold credentials. None is passed on."""
        global _client_pid
        _client_pid = _client_pid or os.getpid()
        if _client_pid != os.getpid():
            # A request from here would hang, and would hang the parent's next one too.
            raise SharedError("obstore does not work in a process forked from one that has used it: spawn it instead")
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise (DeniedError if _DENIED.search(str(error)) else SharedError)(self._cause(error)) from None
        except BaseException as error:
            if type(error).__name__ == "PanicException":  # Rust's, which cannot be imported and is no Exception
                raise SharedError("obstore cannot form a request: check the endpoint and the credentials") from None
            raise

    def _cause(self, error: Exception) -> str:
        text = str(error)
        if known := next((cause for sign, cause in {**self.CAUSES, **_CAUSES}.items() if sign in text), None):
            return known
        if status := status_of(error):
            return f"the server answered {status}" + (f" {code[1]}" if (code := _CODE.search(text)) else "")
        if "DeleteFailed" in text:
            return "the server refused to delete an object"
        return f"the request failed ({type(error).__name__})"


def root_under(prefix: str) -> str:
    return f"{prefix}/{ROOT}".lstrip("/")


def status_of(error: Exception) -> str | None:
    return match[1] if (match := _STATUS.search(str(error))) else None
