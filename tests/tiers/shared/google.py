"""A stand-in for Google Cloud Storage: its XML API's differences from S3, in a proxy in front of SeaweedFS.

fake-gcs-server, the usual emulator, refuses the XML API's PUT, which is how obstore uploads.
"""

import urllib.parse

from tests.tiers.shared.proxy import Proxy, s3_error
from tests.tiers.shared.server import NO_PROXY

TOKEN = "dummy-bearer-token"


class Google(Proxy):
    def environment(self):
        """With a token and an endpoint, no client looks for a metadata service."""
        return NO_PROXY | {"GOOGLE_BASE_URL": self.endpoint, "GOOGLE_BEARER_TOKEN": TOKEN, "GOOGLE_ALLOW_HTTP": "true"}

    def forward(self, method, path, body, headers):
        headers = dict(headers)
        if headers.pop("authorization", None) != f"Bearer {TOKEN}":
            return self.reply(*s3_error(401, "AuthenticationRequired"))
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"
        name, mark, query = path.partition("?")
        path = urllib.parse.quote(urllib.parse.unquote(name)) + mark + query  # it escapes the slashes too
        if method == "DELETE" and super().forward("HEAD", path, b"", headers)[0] == 404:
            return self.reply(*s3_error(404, "NoSuchKey"))
        return super().forward(method, path, body, headers)
