"""Microsoft's emulator of Azure Blob Storage on loopback, with a dummy account and its telemetry off."""

import base64
import contextlib
import hmac
import http.client
import urllib.parse

from tests.tiers.shared.server import NO_PROXY, TOOLS, Server, free_ports

AZURITE = TOOLS / "azurite/bin/azurite-blob"
ACCOUNT, CONTAINER = "dummyaccount", "kvcache"
ACCOUNT_KEY = base64.b64encode(b"dummy-account-key").decode()


def signature(permissions):
    """A shared access signature for the whole account."""
    fields = {"sp": permissions, "ss": "b", "srt": "sco", "st": "", "se": "2099-01-01", "sip": "", "spr": ""}
    fields["sv"] = "2019-12-12"
    signed = "\n".join([ACCOUNT, *fields.values(), ""]).encode()
    fields["sig"] = base64.b64encode(hmac.digest(base64.b64decode(ACCOUNT_KEY), signed, "sha256")).decode()
    return urllib.parse.urlencode({name: value for name, value in fields.items() if value})


class Azurite(Server):
    def __init__(self, folder):
        (self.port,) = free_ports(1)
        command = [AZURITE.with_name("node"), AZURITE, "--blobHost", "127.0.0.1", "--blobPort", self.port]
        command += ["--disableTelemetry", "--inMemoryPersistence", "--silent"]
        super().__init__(folder, command, self._create_container, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"})

    def environment(self, permissions=None):
        """With explicit credentials and an endpoint, no client looks for a managed identity."""
        return NO_PROXY | {
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{self.port}/{ACCOUNT}",
            "AZURE_ALLOW_HTTP": "true",
            **(
                {"AZURE_STORAGE_SAS_TOKEN": signature(permissions)}
                if permissions
                else {"AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY}
            ),
        }

    def _create_container(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("PUT", f"/{ACCOUNT}/{CONTAINER}?restype=container&{signature('cw')}")
            assert connection.getresponse().status == 201
