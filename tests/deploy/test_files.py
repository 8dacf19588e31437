"""The files in deploy/ fit their tools' schemas, each other, and the product."""

import json
import re
import subprocess
import tomllib

import kubernetes_validate
import pytest
import yaml

from tests.deploy.helpers import variables
from tests.support import envoy
from tests.support.manifests import DEPLOY, base_with, container, output_of, pods, render
from tests.support.programs import ROOT
from tests.support.servers import free_address, inference_server, page
from warmkiln import Client, FailedPreconditionError, cli
from warmkiln.transport import AFFINITY_HEADER, INFERENCE_SERVICE, LIVENESS
from warmkiln_hosting import settings
from warmkiln_hosting.server import GRACE_SECONDS
from warmkiln_service.config.settings import Settings
from warmkiln_service.rpc.jobs import worker

JOBS = "kubernetes/jobs"
EVERYTHING = "envoy", "kubernetes/cuda", "kubernetes/models", JOBS, "kubernetes/callers"
OVERLAYS = [(), ("envoy",), ("istio",), EVERYTHING]
KUBERNETES = "1.30", "1.37"
COMPONENT = "app.kubernetes.io/component"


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
    wanted.add("PersistentVolumeClaim")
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
    (scaler,) = of_kind("HorizontalPodAutoscaler", *EVERYTHING)
    requests, jobs = scaler["spec"]["metrics"]
    adapter = yaml.safe_load((DEPLOY / "kubernetes/prometheus-adapter.yaml").read_text())
    (custom,), (external,) = adapter["rules"]["custom"], adapter["rules"]["external"]
    assert custom["name"]["as"] == requests["pods"]["metric"]["name"]
    assert external["name"]["as"] == jobs["external"]["metric"]["name"]
    with inference_server(tmp_path, backend="eager", metrics_listen=(pages := free_address())):
        exposed = set(re.findall(r"^\w+", page(pages, "/metrics")[1], re.MULTILINE))
    assert set() < set(re.findall(r"warmkiln_\w+", json.dumps(adapter))) <= exposed


def test_the_probes_and_the_grace_period_suit_the_config(shipped, compose):
    pod = pods(base_with())["replica"]
    probes = [
        container(pod)[f"{name}Probe"]["grpc"] for name in ("startup", "liveness", "readiness")
    ]
    assert [each.get("service") for each in probes] == [LIVENESS, LIVENESS, None]
    assert {f"0.0.0.0:{each['port']}" for each in probes} == {shipped.listen}
    assert shipped.metrics_listen.endswith(pod["metadata"]["annotations"]["prometheus.io/port"])
    drain = shipped.drain_delay_seconds + shipped.drain_seconds
    # Jobs are put back, and then gRPC and the gateway each wait for their readers.
    needed = drain + worker._PUT_BACK_SECONDS + 2 * GRACE_SECONDS
    assert (grace := pod["spec"]["terminationGracePeriodSeconds"]) >= needed + 15
    assert (
        compose["services"]["warmkiln-replicas"]["stop_grace_period"]
        == f"{grace // 60}m{grace % 60}s"
    )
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


@pytest.mark.parametrize(("mesh", "front"), [("envoy", "proxy"), ("istio", "replica")])
def test_a_client_can_reach_the_gateway_by_each_of_its_names(shipped, mesh, front):
    port = int(shipped.http.split(":")[1])
    for component in {front, "replica"}:
        assert {"name": "http", "containerPort": port} in container(
            pods(base_with(mesh))[component]
        )["ports"]
        assert port in ports_open_to({"warmkiln-client": "true"}, component, mesh)
    (service,) = (
        each
        for each in of_kind("Service", mesh)
        if each["spec"]["selector"][COMPONENT] == front and "clusterIP" not in each["spec"]
    )
    assert port in [each["port"] for each in service["spec"]["ports"]]
    parts = service["metadata"]["name"], service["metadata"]["namespace"], "svc", "cluster.local"
    assert {".".join(parts[:n]) for n in (1, 2, 3, 4)} <= set(shipped.http_hosts)


def ports_open_to(labels, component, mesh):
    """Those of the component, for a Pod with these labels in its namespace."""
    return {
        port["port"]
        for policy in of_kind("NetworkPolicy", mesh)
        if policy["spec"]["podSelector"]["matchLabels"][COMPONENT] == component
        for rule in policy["spec"]["ingress"]
        for peer in rule["from"]
        if "podSelector" in peer and peer["podSelector"]["matchLabels"].items() <= labels.items()
        for port in rule["ports"]
    }


def test_envoy_may_reach_the_ports_that_it_uses_and_the_replicas_listen_on_them(shipped, compose):
    config = yaml.safe_load((DEPLOY / "envoy/envoy.yaml").read_text())["static_resources"]
    ours = (each["load_assignment"] for each in config["clusters"] if each["name"] != "cache")
    used = set(map(int, re.findall(r'"port_value": (\d+)', json.dumps([*ours]))))
    listening = shipped.listen, shipped.http, shipped.metrics_listen
    assert used == {int(each.split(":")[1]) for each in listening}
    labels = pods(base_with("envoy"))["proxy"]["metadata"]["labels"]
    assert ports_open_to(labels, "replica", "envoy") == used
    assert ports_open_to({"warmkiln-client": "true"}, "replica", "envoy") == {50051, 8080}
    published = {
        (each["host_ip"], each["target"]) for each in compose["services"]["envoy"]["ports"]
    }
    assert published == {("127.0.0.1", 50051), ("127.0.0.1", 8080)}


def test_a_fleet_with_no_shared_database_refuses_jobs_and_still_draws(tmp_path):
    url = variables(pods(base_with())["replica"])["WARMKILN_JOBS_DATABASE"]
    (application,) = yaml.safe_load((DEPLOY / "ray/serve.yaml").read_text())["applications"]
    assert f"--jobs-database={url}" in application["args"]["flags"]
    server = inference_server(tmp_path, backend="eager", jobs_database=url)
    with server as address, Client(address, retries=0) as kiln:
        with pytest.raises(FailedPreconditionError, match="set jobs_database"):
            kiln.submit_job("a red circle")
        assert kiln.generate("a red circle", steps=1).images
    assert not (tmp_path / "jobs").exists()


def test_composes_replicas_keep_jobs_in_the_volume_that_they_share(shipped, compose):
    replicas = compose["services"]["warmkiln-replicas"]
    assert (shipped.jobs_database, list(replicas["environment"])) == (None, ["WARMKILN_CONFIG"])
    data_dir = re.search(r"WARMKILN_DATA_DIR=(\S+)", (DEPLOY / "Dockerfile").read_text())[1]
    (volume,) = (each for each in replicas["volumes"] if each["type"] == "volume")
    assert volume["source"] in compose["volumes"]
    assert data_dir.startswith(volume["target"] + "/")


def test_the_job_has_the_models_and_no_secret_of_jobs_or_callers():
    templates = pods(base_with(*EVERYTHING))
    assert variables(templates["precompile"]) == {
        "WARMKILN_DEVICE": "cuda",
        "WARMKILN_MODEL_DIR": "/models",
    }
    for secret in ("warmkiln-jobs", "warmkiln-callers"):
        assert [name for name, pod in templates.items() if secret in json.dumps(pod)] == ["replica"]


def test_istio_retries_each_call_as_envoy_does():
    def route_of(routes, path):
        return next(each for each in routes if f'"{path}"' in json.dumps(each.get("match")))

    config = yaml.safe_load((DEPLOY / "envoy/envoy.yaml").read_text())["static_resources"]
    managers = (
        each["filter_chains"][0]["filters"][0]["typed_config"] for each in config["listeners"]
    )
    envoys = [
        route for each in managers for route in each["route_config"]["virtual_hosts"][0]["routes"]
    ]
    istios = of_kind("VirtualService", "istio")[0]["spec"]["http"]
    methods = "Reload", "SubmitJob", "WatchJob"
    for path in ("/v1/jobs", *(f"/{INFERENCE_SERVICE}/{each}" for each in methods)):
        policy, retries = (
            route_of(envoys, path)["route"].get("retry_policy", {}),
            route_of(istios, path)["retries"],
        )
        assert (policy.get("retry_on"), policy.get("num_retries", 0)) == (
            retries.get("retryOn"),
            retries["attempts"],
        )
    assert not any("timeout" in each for each in istios)
    (subset,) = of_kind("DestinationRule", "istio")[0]["spec"]["subsets"]
    (watching,) = route_of(istios, f"/{INFERENCE_SERVICE}/WatchJob")["route"]
    assert watching["destination"]["subset"] == subset["name"]


def test_the_dockerfile_has_what_the_wheel_needs(compose):
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    for name, usual in re.findall(r"^ARG (\w+)=(\w+)", dockerfile, re.MULTILINE):
        dockerfile = dockerfile.replace(f"${name}", usual)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = {name for line in re.findall(r"EXTRAS=(\S+)", dockerfile) for name in line.split(",")}
    assert all("postgres" in line for line in re.findall(r"EXTRAS=(\S+)", dockerfile))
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
        *[free_address() for _ in "abcd"], replicas_at=[], cache_at=[nowhere]
    )
    replicas, *_, cache = config["static_resources"]["clusters"]
    assert replicas["health_checks"][0]["grpc_health_check"]["service_name"] == INFERENCE_SERVICE
    (patch,) = of_kind("EnvoyFilter", "istio")[0]["spec"]["configPatches"]
    cache |= patch["patch"]["value"] | {"lb_policy": "RING_HASH"}
    done = subprocess.run(envoy.command(config, "--mode", "validate"), capture_output=True)
    assert (done.returncode, b"eprecated" in done.stderr) == (0, False), done.stderr
    policy = of_kind("DestinationRule", "istio")[0]["spec"]["trafficPolicy"]
    assert policy["loadBalancer"]["consistentHash"]["httpHeaderName"] == AFFINITY_HEADER
