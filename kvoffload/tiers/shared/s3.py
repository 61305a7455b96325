"""The shared tier's objects in an S3 bucket."""

import logging
import os
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, cast

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError
from obstore.store import S3Store

from kvoffload.errors import InputError
from kvoffload.tiers.shared.bucket import RETRIES, RETRY_CONFIG, Bucket, root_under, status_of
from kvoffload.tiers.shared.certificates import read_pem
from kvoffload.tiers.shared.storage import Operation, SharedError

if TYPE_CHECKING:
    from obstore.store import ClientConfig

_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID",),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
# obstore reads each from AWS_<NAME>, but only if it is given no options at all.
_OPTIONS = """allow_http allow_invalid_certificates connect_timeout default_content_type http1_only http2_only
    http2_keep_alive_interval http2_keep_alive_timeout http2_keep_alive_while_idle pool_idle_timeout
    pool_max_idle_per_host proxy_url proxy_ca_certificate proxy_excludes randomize_addresses read_timeout timeout
    user_agent"""
_CONFLICT_PAUSE_SECONDS = 0.05
_log = logging.getLogger("kvoffload")


class S3(Bucket):
    PERMISSIONS: ClassVar[Mapping[Operation, str]] = {
        "create": "s3:PutObject",
        "read": "s3:GetObject",
        "list": "s3:ListBucket",
        "delete": "s3:DeleteObject",
    }
    CAUSES: ClassVar[Mapping[str, str]] = {
        "BadScheme": "the endpoint is not https; to allow that, set AWS_ALLOW_HTTP=true",
        "/latest/api/token": "no credentials were found, in the environment or from the instance (~/.aws is not read)",
        "Received redirect": "the bucket is in another region than AWS_REGION says",
        "UnknownIssuer": "the endpoint's certificate is not trusted; for a private authority, set AWS_CA_BUNDLE",
    }

    def __init__(self, bucket: str, prefix: str) -> None:
        # Unlike AWS's own clients, obstore knows neither this variable nor AWS_CA_BUNDLE.
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and not _has_credentials():
            raise InputError(
                "the AWS_* variables give no credentials, and AWS_EC2_METADATA_DISABLED rules out the instance's: "
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (profiles in ~/.aws are not read)"
            )
        options = _client_options()
        try:
            client = S3Store(bucket, prefix=root_under(prefix), retry_config=RETRY_CONFIG, client_options=options)
        except (BaseError, ValueError) as error:
            missing = re.search(r"Missing (\w+)", str(error))
            cause = f"{missing[1]} is missing" if missing else "one has a value that obstore cannot parse"
            raise InputError(f"the AWS_* variables do not describe an S3 client: {cause}") from None
        super().__init__(client)
        self._has_conditions = True

    def _put_if_absent(self, name: str, data: bytes) -> None:
        """Create an object, with a plain put if the server has no conditions. A race then costs the loser's blocks."""
        if self._has_conditions:
            try:
                return self._put_unless_taken(name, data)
            except GenericError as error:
                if status_of(error) != "501":
                    raise
        self.replace(name, data)
        if self._has_conditions:
            self._has_conditions = False
            _log.info("the S3 server does not implement If-None-Match, so uploads are plain puts")
        return None

    def _put_unless_taken(self, name: str, data: bytes) -> None:
        """Only 412 says that the object exists. obstore raises the same for 409, a race that nobody may have won."""
        for attempt in range(RETRIES + 1):
            time.sleep(attempt * _CONFLICT_PAUSE_SECONDS)
            try:
                return super()._put_if_absent(name, data)
            except AlreadyExistsError as error:
                if status_of(error) != "409":
                    raise
        raise SharedError("the server answered 409, since other requests for the same object are under way")


def _client_options() -> "ClientConfig | None":
    if (authorities := read_pem("AWS_CA_BUNDLE")) is None:
        return None
    given = {name: value for name in _OPTIONS.split() if (value := os.environ.get(f"AWS_{name.upper()}"))}
    return cast("ClientConfig", {**given, "root_certificate": authorities})


def _has_credentials() -> bool:
    is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    return is_anonymous or any(all(map(os.environ.get, variables)) for variables in _CREDENTIALS)
