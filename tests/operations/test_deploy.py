"""Checks of deploy/ that need no Kubernetes cluster."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from stayline_cli.main import cli
from tests.operations.compose import ROOT, needs
from tests.support.command import run
from workers import loader

RULE_TESTS = Path(__file__).with_name("rules_test.yml")
RULES = (ROOT / "deploy/rules.yml").read_text()
FOLDER = ROOT / "deploy/kubernetes"
MANIFESTS = {
    f"{manifest['kind']}/{manifest['metadata']['name']}": manifest
    for kustomization in sorted(FOLDER.rglob("kustomization.yaml"))
    for file in yaml.safe_load(kustomization.read_text())["resources"]
    for document in yaml.safe_load_all(kustomization.with_name(file).read_text())
    for manifest in document.get("items", [document])
}


@needs("promtool")
async def test_promtool_passes_the_configuration_and_the_rules():
    for check in (
        ("check", "config", ROOT / "deploy/prometheus.yml"),
        ("test", "rules", RULE_TESTS),
    ):
        result = await run("promtool", *check)
        assert result.status == 0, result


def test_each_alert_has_a_unit_test_and_a_remedy():
    alerts = set(re.findall(r"alert: (\w+)", RULES))
    assert alerts == set(re.findall(r"alertname: (\w+)", RULE_TESTS.read_text()))
    page = (ROOT / "docs/guides/operations.md").read_text()
    assert alerts == set(re.findall(r"^\| `(Stayline\w+)`", page, re.MULTILINE))


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_matches_the_kubernetes_schema(name):
    assert kubernetes_validate.validate(MANIFESTS[name], "1.34", strict=True)


@pytest.mark.parametrize("role", ["gateway", "worker", "stt", "chat", "tts"])
def test_a_pod_has_valid_flags_and_time_to_drain(role):
    pod = MANIFESTS[f"Deployment/stayline-{role}"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    name, *arguments = container["args"]
    flags = cli.get_command(None, name).make_context(name, [*arguments, "--redis=x"]).params
    assert pod["terminationGracePeriodSeconds"] >= flags["drain_timeout"] + 10
    assert {"name": "admin", "containerPort": flags["admin_port"]} in container["ports"]
    if name == "worker":
        loader.build(flags["adapter"], flags["options"])


@pytest.mark.parametrize(
    "service", ["gateway-1", "gateway-2", "worker", "gpu-worker", "vllm-worker"]
)
def test_a_compose_service_has_time_to_drain(service):
    described = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"][service]
    name, *arguments = (word for word in described["command"] if "$" not in word)
    arguments += ["--redis=x", *(["--adapter=x"] if service == "worker" else [])]
    flags = cli.get_command(None, name).make_context(name, arguments).params
    assert int(described["stop_grace_period"].removesuffix("s")) >= flags["drain_timeout"] + 10


@pytest.mark.parametrize("role", ["worker", "stt", "chat", "tts"])
def test_an_autoscaler_uses_metrics_that_rules_record(role):
    values = yaml.safe_load((FOLDER / "prometheus-adapter.yaml").read_text())
    series = {rule["name"]["as"]: rule["seriesQuery"] for rule in values["rules"]["external"]}
    for asked in MANIFESTS[f"HorizontalPodAutoscaler/stayline-{role}"]["spec"]["metrics"]:
        assert f"record: {series[asked['external']['metric']['name']]}\n" in RULES
