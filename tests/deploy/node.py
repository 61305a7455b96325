"""A stand-in for one node's kubelet, which runs the pods of a rendered chart as real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx
import psutil

from tests.deploy import container
from tests.rig import engine_environment, wait_until
from tests.rig.forks import Fork


class Node(contextlib.ExitStack):
    """Its hostPaths and claims lie under `folder`. Its pods are killed when it closes."""

    def __init__(self, folder, release=None, secrets=None):
        super().__init__()
        self.folder, self.release, self._secrets = folder, release, secrets or {}

    def host_path(self, path):
        return self.folder / "host" / path.lstrip("/")

    def claim(self, name):
        (folder := self.folder / "claims" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def start(self, kind, command=None, main=None):
        """Start the pod of the release's object of this kind, with another command if one is given.

        With `main`, that function stands for the command, in a fork of a process that has vLLM imported.
        """
        pod = self.release.template(kind)["spec"]
        volumes = {it["name"]: self._volume(it, pod["securityContext"]["fsGroup"]) for it in pod["volumes"]}
        for first in pod.get("initContainers", ()):
            self.run(self._spec(pod, first, volumes)).output()
        described = self.release.container(kind)
        spec = self._spec(pod, described, volumes)
        return self.run(spec | {"command": command or spec["command"]}, described, main)

    def run(self, spec, described=None, main=None):
        with mock.patch.dict(os.environ, {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}, clear=True):
            image = engine_environment() | {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        spec = spec | {"root": tempfile.mkdtemp(dir=self.folder), "env": image | spec["env"]}
        return self.enter_context(Pod(spec, described, main))

    def _spec(self, pod, described, volumes):
        user, variables = pod["securityContext"] | described["securityContext"], {}
        for source in described.get("envFrom", ()):
            if "secretRef" in source:
                variables |= self._secrets[source["secretRef"]["name"]]
            else:
                variables |= self.release.one("ConfigMap", source["configMapRef"]["name"])["data"]
        return {
            "command": described["command"] + described.get("args", []),
            "env": variables | {it["name"]: it["value"] for it in described["env"]},
            "mounts": [(it["mountPath"], volumes[it["name"]], "readOnly" in it) for it in described["volumeMounts"]],
            "uid": user["runAsUser"],
            "gid": user["runAsGroup"],
            "groups": [user["fsGroup"]],
        }

    def _volume(self, volume, group):
        """The volume's folder, or None for memory. As in Kubernetes, all but a hostPath get the pod's fsGroup."""
        match volume:
            case {"hostPath": {"path": path, "type": kind}}:
                if kind == "DirectoryOrCreate":
                    self.host_path(path).mkdir(0o755, parents=True, exist_ok=True)
                return str(self.host_path(path))
            case {"hostPath": {"path": path}}:
                return str(self.host_path(path))
            case {"emptyDir": {"medium": "Memory"}}:
                return None
            case {"persistentVolumeClaim": {"claimName": name}}:
                folder = self.claim(name)
            case {"emptyDir": _}:
                folder = Path(tempfile.mkdtemp(dir=self.folder))
            case {"secret": secret}:
                folder = Path(tempfile.mkdtemp(dir=self.folder))
                for item in secret["items"]:
                    (folder / item["path"]).write_text(self._secrets[secret["secretName"]][item["key"]])
                    (folder / item["path"]).chmod(secret.get("defaultMode", 0o644))
        for path in (folder, *folder.rglob("*")) if folder.stat().st_gid != group else ():
            os.chown(path, -1, group)
            path.chmod(path.stat().st_mode | (0o2070 if path.is_dir() else 0o040))
        return str(folder)


class Pod:
    def __init__(self, spec, described, main):
        self._described, self._fork = described, Fork() if main else None
        self._log = Path(f"{spec['root']}.log")
        if self._fork:
            self._fork.start(container.run, spec, main)
            self._runtime = psutil.Process(self._fork.pid)
        else:
            with self._log.open("wb") as log:
                command = [sys.executable, "-I", container.__file__, json.dumps(spec)]
                self._runtime = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    @property
    def log(self):
        return self._fork.log if self._fork else self._log.read_text(errors="replace")

    @property
    def process(self):
        """Its process 1."""
        return wait_until(lambda: self._check_running() or self._runtime.children())[0]

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log or self._check_running())

    def wait_until_ready(self):
        def passes(probe):
            with contextlib.suppress(httpx.TransportError):
                return self.request("GET", **self._described[probe]["httpGet"]).is_success

        wait_until(lambda: passes("startupProbe"), 400)
        assert passes("readinessProbe") and passes("livenessProbe")
        return self

    def request(self, method, path, port="http", **options):
        """Ask from within the pod's network, which nothing else can reach."""

        def ask():
            with open(f"/proc/{self.process.pid}/ns/net") as network:
                if os.fstat(network.fileno()).st_ino == os.stat("/proc/self/ns/net").st_ino:
                    raise httpx.ConnectError("the pod has no network yet")
                container.call("setns", network.fileno(), container.NEW_NETWORK)
            with httpx.Client(trust_env=False, verify=False, timeout=120) as client:
                return client.request(method, f"http://127.0.0.1:{number}{path}", **options)

        (number,) = (it["containerPort"] for it in self._described["ports"] if it["name"] == port)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(ask).result()

    def output(self):
        """Wait for the pod to succeed, and return its log."""
        assert self._runtime.wait(120) == 0, self.log
        return self.log

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.output()

    def kill(self):
        """SIGKILL to process 1, which takes all others along."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self._runtime.children() or [self._runtime]:
                process.kill()
        self._runtime.wait(60)
        if self._fork:
            self._fork.kill()

    def _check_running(self):
        assert self._runtime.is_running() and self._runtime.status() != psutil.STATUS_ZOMBIE, self.log[-8000:]

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error:
            print(self.log[-6000:])
        self.kill()
