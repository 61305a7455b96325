"""The Helm chart, as the real `helm` renders it."""

import json
import os
import subprocess

import pytest
import yaml

from tests.docs.pages import ROOT

CHART = ROOT / "deploy/chart"
HELM = ROOT / ".venv-tools/helm/bin/helm"
IMAGE = {"image": "example/kvoffload:1"}


def helm(*arguments, values=None):
    if not HELM.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs scripts/install-servers")
    command = [HELM, *arguments, *([] if values is None else ["--values", "-"])]
    text = values if isinstance(values, str) else json.dumps(values)
    return subprocess.run(command, input=text, capture_output=True, text=True, env={"KUBECONFIG": os.devnull})


class Release:
    """The objects that the chart gives for these values, which are a mapping or the text of a file."""

    def __init__(self, values, chart=CHART, name="kvoffload"):
        rendered = helm("template", name, chart, values=values if isinstance(values, str) else IMAGE | values)
        assert rendered.returncode == 0, rendered.stderr
        self.objects = list(filter(None, yaml.safe_load_all(rendered.stdout)))

    def all(self, kind):
        return [it for it in self.objects if it["kind"] == kind]

    def one(self, kind, name=None):
        (found,) = (it for it in self.all(kind) if name in (None, it["metadata"]["name"]))
        return found

    def template(self, kind):
        spec = self.one(kind)["spec"]
        return (spec["jobTemplate"]["spec"] if kind == "CronJob" else spec)["template"]

    def container(self, kind):
        (container,) = self.template(kind)["spec"]["containers"]
        return container
