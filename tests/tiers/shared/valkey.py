"""Real Valkey servers on loopback, alone or as a cluster, with a dummy password."""

import contextlib
import subprocess

from tests.tiers import kit
from tests.tiers.shared.server import TOOLS, Server, free_ports

VALKEY = TOOLS / "valkey/bin/valkey-server"
PASSWORD = "dummy-valkey-password"
ENVIRONMENT = {"VALKEY_PASSWORD": PASSWORD}


class Valkey(Server):
    def __init__(self, folder, port=None, **settings):
        self.port = port or free_ports(1)[0]
        self.url = f"valkey://127.0.0.1:{self.port}"
        defaults = {"maxmemory": "2gb", "maxmemory_policy": "volatile-lru", "save": "", "requirepass": PASSWORD}
        command = [VALKEY, "--bind", "127.0.0.1", "--port", self.port]
        for name, value in (defaults | settings).items():
            command += [f"--{name.replace('_', '-')}", value]
        super().__init__(folder, command, lambda: self.call("PING"))

    def call(self, *command):
        """Through the server's own command line client."""
        client = [VALKEY.with_name("valkey-cli"), "-e", "-h", "127.0.0.1", "-p", self.port, *command]
        environment = {"VALKEYCLI_AUTH": PASSWORD}
        done = subprocess.run(list(map(str, client)), env=environment, capture_output=True, text=True, check=True)
        return done.stdout.strip()

    def info(self, section):
        return dict(line.split(":", 1) for line in self.call("INFO", section).splitlines() if ":" in line)


class Cluster:
    """Three primaries."""

    def __init__(self, folder):
        self.nodes, ports = [], free_ports(6)
        for number, (port, bus) in enumerate(zip(ports[:3], ports[3:], strict=True)):
            (home := folder / str(number)).mkdir()
            self.nodes.append(node := Valkey(home, port, cluster_enabled="yes", cluster_port=bus))
            node.call("CLUSTER", "ADDSLOTSRANGE", number * 16384 // 3, (number + 1) * 16384 // 3 - 1)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            node.call("CLUSTER", "MEET", "127.0.0.1", ports[0], ports[3])
        self.url = self.nodes[0].url
        kit.wait_for(lambda: all("cluster_state:ok" in node.call("CLUSTER", "INFO") for node in self.nodes))

    @contextlib.contextmanager
    def frozen(self):
        with contextlib.ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node.frozen())
            yield

    @property
    def is_running(self):
        return all(node.is_running for node in self.nodes)

    def close(self):
        for node in self.nodes:
            node.close()
