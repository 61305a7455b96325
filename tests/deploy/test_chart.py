"""What the chart renders, and what it refuses."""

import json
import os
import re
import tomllib
from unittest import mock

import pytest
import yaml

from kvoffload import settings
from kvoffload.service.server.loop import SHUTDOWN_SECONDS
from kvoffload.units import MIB, parse_size
from tests.deploy.chart import CHART, IMAGE, Release, helm
from tests.docs.pages import ROOT, examples

WORKLOADS = ("DaemonSet", "Deployment", "CronJob")
EVERYTHING = {
    "ramSize": "1.5TiB",
    "stagingSize": "2 GB",
    "group": 1000540000,
    "drives": ["/mnt/nvme0", "/mnt/local disks/1"],
    "encryption": {"secretName": "kv-keys"},
    "shared": {"url": "s3://my-bucket/kv", "credentialsSecret": "s3", "env": {"AWS_ALLOW_HTTP": True}},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}},
    "engine": {"enabled": True, "model": "a/b", "gpus": 4, "args": ['--x={"a": "b: #c"}']},
}


@pytest.fixture(scope="module")
def release():
    return Release(EVERYTHING)


@pytest.mark.parametrize("values", [{}, EVERYTHING | {"store": {"prepare": True}}], ids=["defaults", "everything"])
def test_it_lints(values):
    linted = helm("lint", "--strict", CHART, values=IMAGE | values)
    assert linted.returncode == 0, linted.stdout + linted.stderr


def test_the_defaults_need_no_operator():
    assert sorted(it["kind"] for it in Release({}).objects) == ["ConfigMap", "DaemonSet", "Service"]


@pytest.mark.parametrize("kind", WORKLOADS)
def test_every_pod_is_unprivileged_and_mounts_what_it_has(release, kind):
    pod, container = release.template(kind)["spec"], release.container(kind)
    rights = pod["securityContext"] | container["securityContext"]
    assert rights["runAsNonRoot"] and rights["runAsUser"] and rights["runAsGroup"] == rights["fsGroup"] == 1000540000
    assert rights["readOnlyRootFilesystem"] and rights["capabilities"] == {"drop": ["ALL"]}
    assert not rights["allowPrivilegeEscalation"] and not {"initContainers", "hostPID", "hostIPC"} & set(pod)
    mounts = {it["name"]: it["mountPath"] for it in container["volumeMounts"]}
    assert list(mounts) == [it["name"] for it in pod["volumes"]]
    assert ("keys" in mounts, "shm" in mounts) == (kind != "CronJob", kind == "Deployment")
    variables = {it["name"]: it["value"] for it in container["env"]}
    assert (variables["HOME"], variables["AWS_ALLOW_HTTP"]) == (mounts["home"], "true")
    assert {"secretRef": {"name": "s3"}} in container["envFrom"]


def test_both_limits_hold_the_whole_ram_tier_and_the_node_reserves_it_once(release):
    def memory(kind):
        resources = release.container(kind)["resources"]
        return [parse_size(resources[it]["memory"]) for it in ("requests", "limits")]

    tier = -(-(parse_size("1.5TiB") + parse_size("2GB")) // MIB) * MIB
    assert memory("DaemonSet") == [parse_size("4GiB") + tier] * 2
    assert memory("Deployment") == [parse_size("32GiB"), parse_size("32GiB") + tier]
    assert release.template("DaemonSet")["spec"]["terminationGracePeriodSeconds"] > SHUTDOWN_SECONDS


@pytest.mark.parametrize("kind", ["DaemonSet", "Deployment"])
def test_each_drive_is_mounted_at_the_path_that_the_setting_names(release, kind):
    with mock.patch.dict(os.environ, release.one("ConfigMap", "kvoffload-settings")["data"]):
        assert list(map(str, settings.environment_values()["drives"])) == EVERYTHING["drives"]
    volumes = {it["name"]: it.get("hostPath") for it in release.template(kind)["spec"]["volumes"]}
    mounts = [it for it in release.container(kind)["volumeMounts"] if it.get("mountPropagation") == "HostToContainer"]
    assert [(it["mountPath"], volumes[it["name"]]) for it in mounts] == [
        (it, {"path": it}) for it in EVERYTHING["drives"]
    ]


def test_the_engine_gets_its_gpus_and_its_flags_as_written(release):
    engine = release.container("Deployment")
    assert engine["args"][-2:] == ["--tensor-parallel-size=4", *EVERYTHING["engine"]["args"]]
    assert engine["resources"]["limits"]["nvidia.com/gpu"] == 4


def test_a_packaged_chart_monitors_both_pods_with_the_manuals_alerts_and_dashboard(tmp_path):
    assert helm("package", CHART, "--destination", tmp_path).returncode == 0
    release = Release(EVERYTHING, *tmp_path.iterdir(), name="a-release-with-the-longest-name-that-helm-will-accept")
    assert len(release.one("CronJob")["metadata"]["name"]) <= 52
    *groups, own = release.one("PrometheusRule")["spec"]["groups"]
    assert groups == yaml.safe_load((ROOT / "docs/monitoring/alerts.yaml").read_text())["groups"]
    (dashboard,) = (it for it in release.all("ConfigMap") if "grafana_dashboard" in it["metadata"]["labels"])
    assert dashboard["data"] == {"kvoffload.json": (ROOT / "docs/monitoring/grafana.json").read_text()}

    monitor, watched = release.one("ServiceMonitor"), {}
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    for service in release.all("Service"):
        assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        (port,), selector = service["spec"]["ports"], service["spec"]["selector"].items()
        (kind,) = (it for it in WORKLOADS if selector <= release.template(it)["metadata"]["labels"].items())
        assert monitor["spec"]["endpoints"][0]["port"] == port["name"]
        assert port["targetPort"] == release.container(kind)["ports"][0]["name"]
        watched[kind] = service["metadata"]["name"]
    assert set(watched) == {"DaemonSet", "Deployment"}
    assert f'service="{watched["DaemonSet"]}"' in own["rules"][0]["expr"]


def test_settings_arrive_as_yaml_has_them_written_and_restart_the_pods():
    written = "{mode: off, keep_tokens: yes, min_free: 20000000000, audit: 0.001, ttl: 14d}"
    release = Release(f"image: a\ndiskSize: 0\nsettings: {written}")
    with mock.patch.dict(os.environ, release.one("ConfigMap")["data"]):
        given = settings.environment_values()
    wanted = {"mode": "off", "keep_tokens": True, "min_free": 2 * 10**10, "audit": 0.001, "ttl": 14 * 86400}
    assert given == wanted | {"store": given["store"], "disk_size": 0, "drives": ()}
    assert release.template("DaemonSet")["metadata"] != Release({}).template("DaemonSet")["metadata"]


def test_the_chart_takes_every_setting_that_a_node_can_have():
    schema = json.loads((CHART / "values.schema.json").read_text())
    with_own_values = {"store", "drives", "ram_size", "staging_size", "disk_size", "shared", "encryption_key_file"}
    of_one_model = {"weights_id"}
    others = set(settings.MEANINGS) - with_own_values - of_one_model
    assert set(schema["properties"]["settings"]["propertyNames"]["enum"]) == others


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": ""}, "image is required"),
        ({"ramSize": 200}, "ramSize"),
        ({"ram_size": "200GiB"}, "ram_size"),
        ({"settings": {"time_to_live": "1d"}}, "time_to_live"),
        *(({"drives": it}, "drives") for it in ("/mnt/a", ["nvme0"], ["/mnt/a,/mnt/b"], ["/mnt/*"], ["/a", "/a"])),
        ({"drives": ["/var/cache/kv"]}, "where the pods mount the store"),
        ({"service": {"user": 0}}, "user"),
        ({"encryption": {"secret": "kv-keys"}}, "secret"),
        ({"engine": {"enabled": True}}, "engine.model is required"),
        ({"shared": {"url": "file:///mnt/kv"}}, "shared.volume"),
    ],
)
def test_bad_values_are_refused_by_name(values, cause):
    refused = helm("template", CHART, values=IMAGE | values)
    assert refused.returncode and cause in refused.stderr.partition("Error:")[2]


def test_the_manuals_values_give_a_whole_fleet():
    release = Release(*examples("docs/deploy.md", "yaml"))
    assert {*WORKLOADS, "ServiceMonitor", "PrometheusRule"} <= {it["kind"] for it in release.objects}
    page = (ROOT / "docs/deploy.md").read_text()
    for kind in ("DaemonSet", "Deployment"):
        assert f"{parse_size(release.container(kind)['resources']['limits']['memory']) >> 30} GiB" in page


def test_the_image_has_the_tested_vllm_and_every_extra_that_is_not_another_engine():
    dockerfile, project = (ROOT / "deploy/Dockerfile").read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert f"vllm=={re.search(r'vllm-openai:v([0-9.]+)', dockerfile)[1]}" in project["dependency-groups"]["test"]
    extras = re.search(r"EXTRAS=(\S+)", dockerfile)[1].split(",")
    assert set(extras) == set(project["project"]["optional-dependencies"]) - {"transformers"}
    build = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {it.split("/")[0] for it in build["packages"]} | {build["hooks"]["custom"]["path"], "pyproject.toml"}
    needed |= set(re.findall(r"/source/(\S+)", dockerfile))
    assert needed <= set(re.findall("^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE))
