"""The files in deploy/ fit their tools' schemas, each other, and the product."""

import json
import re
import subprocess
import tomllib

import kubernetes_validate
import pytest
import yaml

from tests.support import envoy
from tests.support.manifests import DEPLOY, base_with, container, output_of, pods, render
from tests.support.programs import ROOT
from tests.support.servers import free_address, inference_server, page
from warmkiln import cli
from warmkiln.transport import AFFINITY_HEADER, INFERENCE_SERVICE, LIVENESS
from warmkiln_hosting import settings
from warmkiln_service.config.settings import Settings

OVERLAYS = [(), ("envoy",), ("istio",), ("envoy", "kubernetes/cuda")]
KUBERNETES = "1.30", "1.37"


@pytest.fixture(scope="module")
def compose():
    return json.loads(
        output_of("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json")
    )


@pytest.fixture(scope="module")
def shipped():
    file = settings.from_file(Settings, DEPLOY / "kubernetes/base/warmkiln.toml")
    return settings.resolve(Settings, file)


def of_kind(kind, *components):
    return [each for each in base_with(*components) if each["kind"] == kind]


@pytest.mark.parametrize("version", KUBERNETES)
def test_every_overlay_renders_to_valid_objects(version):
    rendered = [*(base_with(*each) for each in OVERLAYS), render(DEPLOY / "kubernetes/example")]
    objects = {json.dumps(each): each for overlay in rendered for each in overlay}.values()
    native = [each for each in objects if "istio.io" not in each["apiVersion"]]
    for each in native:
        kubernetes_validate.validate(each, version, strict=True)
    wanted = {"Job", "HorizontalPodAutoscaler", "NetworkPolicy", "PodDisruptionBudget"}
    assert wanted < {each["kind"] for each in native}


def test_every_flag_exists(compose, capsys):
    workloads = (pod for each in OVERLAYS for pod in pods(base_with(*each)).values())
    commands = [container(pod)["args"] for pod in workloads if container(pod)["name"] == "warmkiln"]
    commands += filter(None, (each.get("command") for each in compose["services"].values()))
    (application,) = yaml.safe_load((DEPLOY / "ray/serve.yaml").read_text())["applications"]
    commands.append(["serve", *application["args"]["flags"]])
    assert len(commands) == 3 * len(OVERLAYS) + 3 + 1
    for command in commands:
        with pytest.raises(SystemExit, match="0"):
            cli.main([*(word for word in command if not word.startswith("-")), "--help"])
        known = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
        assert {word.partition("=")[0] for word in command if word.startswith("-")} <= known


def test_every_variable_and_metric_exists(tmp_path):
    text = "".join(path.read_text() for path in DEPLOY.rglob("*") if path.is_file())
    known = {f"WARMKILN_{name.upper()}" for name in ("config", *Settings.model_fields)}
    assert set() < set(re.findall(r"WARMKILN_[A-Z_]+", text)) <= known
    (scaler,) = of_kind("HorizontalPodAutoscaler")
    name = scaler["spec"]["metrics"][0]["pods"]["metric"]["name"]
    adapter = yaml.safe_load((DEPLOY / "kubernetes/prometheus-adapter.yaml").read_text())
    assert adapter["rules"]["custom"][0]["name"]["as"] == name
    with inference_server(tmp_path, backend="eager", metrics_listen=(pages := free_address())):
        assert f"\n{name}{{" in page(pages, "/metrics")[1]


def test_the_probes_and_the_grace_period_suit_the_config(shipped, compose):
    pod = pods(base_with())["replica"]
    probes = [
        container(pod)[f"{name}Probe"]["grpc"] for name in ("startup", "liveness", "readiness")
    ]
    assert [each.get("service") for each in probes] == [LIVENESS, LIVENESS, None]
    assert {f"0.0.0.0:{each['port']}" for each in probes} == {shipped.listen}
    assert shipped.metrics_listen.endswith(pod["metadata"]["annotations"]["prometheus.io/port"])
    drain = shipped.drain_delay_seconds + shipped.drain_seconds
    assert pod["spec"]["terminationGracePeriodSeconds"] > drain
    host = shipped.cache.partition(":")[0]
    assert host in compose["services"]
    assert host in {each["metadata"]["name"] for each in of_kind("Service")}


@pytest.mark.parametrize("components", OVERLAYS)
def test_each_selector_finds_one_workload_and_each_mount_a_volume(components):
    templates = pods(objects := base_with(*components)).values()
    for each in objects:
        spec = each.get("spec", {})
        if selector := spec.get("selector") or spec.get("podSelector"):
            labels = selector.get("matchLabels", selector).items()
            assert sum(labels <= pod["metadata"]["labels"].items() for pod in templates) == 1
        if pod := spec.get("template"):
            claims = (claim["metadata"] for claim in spec.get("volumeClaimTemplates", []))
            volumes = {volume["name"] for volume in (*pod["spec"]["volumes"], *claims)}
            assert {mount["name"] for mount in container(pod)["volumeMounts"]} == volumes


def test_the_dockerfile_has_what_the_wheel_needs(compose):
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    for name, usual in re.findall(r"^ARG (\w+)=(\w+)", dockerfile, re.MULTILINE):
        dockerfile = dockerfile.replace(f"${name}", usual)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = {name for line in re.findall(r"EXTRAS=(\S+)", dockerfile) for name in line.split(",")}
    assert {"service", "cuda"} < extras <= project["project"]["optional-dependencies"].keys()
    lines = re.findall(r"^COPY (?!--)(.+) \S+$", dockerfile, re.MULTILINE)
    copied = {name for line in lines for name in line.split()}
    assert copied == set(re.findall(r"!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {package.rpartition("/")[0] for package in packages} < copied
    targets = {each["build"]["target"] for each in compose["services"].values() if "build" in each}
    assert targets <= set(re.findall(r" AS (\w+)", dockerfile))


def test_envoy_accepts_istios_patch_and_both_use_the_clients_names():
    nowhere = "127.0.0.1:1"
    config = envoy.configuration(
        *[free_address() for _ in "abc"], replicas_at=[], cache_at=[nowhere]
    )
    replicas, cache = config["static_resources"]["clusters"]
    assert replicas["health_checks"][0]["grpc_health_check"]["service_name"] == INFERENCE_SERVICE
    (patch,) = of_kind("EnvoyFilter", "istio")[0]["spec"]["configPatches"]
    cache |= patch["patch"]["value"] | {"lb_policy": "RING_HASH"}
    done = subprocess.run(envoy.command(config, "--mode", "validate"), capture_output=True)
    assert (done.returncode, b"eprecated" in done.stderr) == (0, False), done.stderr
    policy = of_kind("DestinationRule", "istio")[0]["spec"]["trafficPolicy"]
    assert policy["loadBalancer"]["consistentHash"]["httpHeaderName"] == AFFINITY_HEADER
