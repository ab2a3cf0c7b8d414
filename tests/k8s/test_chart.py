"""The Helm chart gives what kustomize does, and installs, upgrades and rolls back on a real API server."""

import json
import subprocess
from importlib import metadata

import pytest
import yaml

from tests.support.manifests import EXTRAS, K8S, OVERLAYS, Manifests, render
from tests.support.tools import tool

SPLIT = ("gpu", "monitoring", "autoscaling", *EXTRAS, "split", "prefill-autoscaling")
COMMIT = "a10cc1512eabd3dde888204e902eca88bddb4951"


def components_of(overlay):
    listed = yaml.safe_load((K8S / "overlays" / overlay / "kustomization.yaml").read_text())["components"]
    return tuple(path.rpartition("/")[2] for path in listed)


LAYOUTS = [*map(components_of, OVERLAYS), SPLIT, ("cpu", "istio", "split"), ("gpu", *EXTRAS, "multi-node")]


def helm(*arguments, values=None, **options):
    line = [tool("helm"), *map(str, arguments), *(["--values=-"] if values else ())]
    return subprocess.run(line, input=json.dumps(values), capture_output=True, text=True, **options)


def templated(namespace="tokenloom", **values):
    result = helm("template", "tokenloom", K8S, "--namespace", namespace, values=values)
    assert (result.returncode, result.stderr) == (0, "")
    return Manifests(filter(None, yaml.safe_load_all(result.stdout)))


def comparable(value):
    """Without the two ways to roll pods on a change of options, and with named items in any order."""
    if isinstance(value, list):
        items = [*map(comparable, value)]
        is_named = all(isinstance(each, dict) and "name" in each for each in items)
        return sorted(items, key=lambda each: each["name"]) if is_named else items
    if isinstance(value, dict):
        kept = {key: comparable(each) for key, each in value.items() if key != "checksum/options"}
        return {key: each for key, each in kept.items() if each or key not in ("annotations", "env")}
    is_hashed = isinstance(value, str) and value[:-10] in ("tokenloom-router-", "tokenloom-worker-")
    return value[:-11] if is_hashed else value


def by_name(manifests):
    objects = (comparable(each) for each in manifests if each["kind"] != "Namespace")
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def test_the_layouts_cover_every_component_and_the_chart_has_this_version():
    assert {name for layout in LAYOUTS for name in layout} == {path.name for path in (K8S / "components").iterdir()}
    assert yaml.safe_load((K8S / "Chart.yaml").read_text())["appVersion"] == metadata.version("tokenloom")


@pytest.mark.parametrize("components", LAYOUTS, ids="+".join)
def test_the_chart_gives_what_kustomize_gives(components):
    assert by_name(templated(components=components)) == by_name(render("base", components))


def test_split_roles_have_their_own_pods_sizes_and_autoscalers_behind_the_one_service():
    values = {
        "worker": {"resources": {"limits": {"memory": "30Gi"}}, "env": {"TOKENLOOM_MAX_IMAGE_PIXELS": 16777216}},
        "prefill": {"resources": {"limits": {"nvidia.com/gpu": 2}}, "nodeSelector": {"pool": "fast"}},
        "image": {"registry": "registry.example", "tag": "next"},
    }
    manifests = templated("team", components=SPLIT, **values)
    service = manifests.one("Service", "tokenloom-workers")["spec"]["selector"]
    for role, gpus in (("prefill", 2), ("decode", 1)):
        spec = manifests.one("Deployment", f"tokenloom-{role}")["spec"]
        [container] = spec["template"]["spec"]["containers"]
        assert {"name": "TOKENLOOM_ROLE", "value": role} in container["env"]
        assert container["resources"]["limits"] == {"memory": "30Gi", "nvidia.com/gpu": gpus}
        assert container["image"] == "registry.example/tokenloom-worker-cuda:next"
        assert ("nodeSelector" in spec["template"]["spec"]) == (role == "prefill")
        assert spec["selector"]["matchLabels"] == service | {"app.kubernetes.io/component": role}
    scaled = {each["spec"]["scaleTargetRef"]["name"] for each in manifests.of("ScaledObject")}
    assert scaled == {"tokenloom-prefill", "tokenloom-decode"}
    assert manifests.one("ConfigMap", "tokenloom-worker")["data"]["TOKENLOOM_MAX_IMAGE_PIXELS"] == "16777216"
    queries = [
        trigger["metadata"]["query"] for each in manifests.of("ScaledObject") for trigger in each["spec"]["triggers"]
    ]
    assert all('namespace="team"' in query and 'namespace="tokenloom"' not in query for query in queries)


def test_a_router_gets_a_core_and_memory_for_each_of_its_processes():
    manifests = templated(router={"processes": 3, "resources": {"requests": {"memory": "2Gi"}}})
    [container] = manifests.one("Deployment", "tokenloom-router")["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == {"requests": {"cpu": "3", "memory": "2Gi"}, "limits": {"memory": "18Gi"}}
    assert manifests.one("ConfigMap", "tokenloom-router")["data"]["TOKENLOOM_PROCESSES"] == "3"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"components": ["cuda"]}, "there is no components/cuda"),
        ({"components": ["split", "cpu"]}, "list them after"),
        ({"components": ["gpu", "multi-node", "split"]}, "cannot be combined"),
        ({"model": "org/name"}, "model needs a revision"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, message):
    assert message in helm("template", "tokenloom", K8S, values=values).stderr


def test_it_installs_upgrades_and_rolls_back_under_restricted_pod_security(kubectl):
    def run(*arguments, **values):
        server = (f"--kube-apiserver={kubectl.server}", "--kube-token=test", "--kube-ca-file=apiserver.crt")
        home = {"HOME": str(kubectl.folder)}
        return helm(*arguments, "--namespace=llm", *server, values=values, cwd=kubectl.folder, env=home)

    def state():
        """Each Deployment's generation, and the workers' model."""
        objects = Manifests(json.loads(kubectl("-n", "llm", "get", "deployments,configmaps", "-ojson").stdout)["items"])
        generations = {each["metadata"]["name"]: each["metadata"]["generation"] for each in objects.of("Deployment")}
        return generations, objects.one("ConfigMap", "tokenloom-worker")["data"]["TOKENLOOM_MODEL"]

    def succeeds(result):
        assert (result.returncode, result.stderr) == (0, "")

    # For a Deployment, pod security gives its verdict as a warning.
    levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
    succeeds(kubectl("create", "namespace", "llm"))
    succeeds(kubectl("label", "namespace", "llm", *levels))
    succeeds(run("install", "tokenloom", K8S))
    assert state() == ({"tokenloom-router": 1, "tokenloom-worker": 1}, model := "HuggingFaceTB/SmolLM2-135M-Instruct")
    succeeds(run("upgrade", "tokenloom", K8S, model="org/next", revision=COMMIT))
    assert state() == ({"tokenloom-router": 1, "tokenloom-worker": 2}, "org/next")
    succeeds(run("upgrade", "tokenloom", K8S, components=["gpu", *EXTRAS, "split"], decode={"replicas": 3}))
    assert state()[0] == {"tokenloom-router": 2, "tokenloom-prefill": 1, "tokenloom-decode": 1}
    succeeds(run("rollback", "tokenloom", 1))
    assert state() == ({"tokenloom-router": 3, "tokenloom-worker": 1}, model)

    pod = {"spec": {"template": {"spec": {"hostNetwork": True}}}}
    patch = {"kind": "Deployment", "metadata": {"name": "tokenloom-router"}, **pod}
    assert "PodSecurity" in run("upgrade", "tokenloom", K8S, patches=[patch]).stderr
