"""Built-in kinds go before a real API server. The others are held to models made from their definitions.

No package has LeaderWorkerSet's definition, so only its pods are checked, unless CRD_FOLDER names a folder with the
definitions of all the custom kinds. The API server then checks those too.
"""

import copy
import os

import pydantic
import pytest

from tests.support.manifests import render
from tests.support.tools import package

_MODELS = {
    "keda.sh/v1alpha1": "keda.v1alpha1",
    "monitoring.coreos.com/v1": "prometheus_operator.v1",
    "networking.istio.io/v1": "istio.networking.v1",
    "security.istio.io/v1": "istio.security.v1",
}
_CRDS = os.environ.get("CRD_FOLDER")


@pytest.fixture(scope="module")
def complaints(kubectl):
    """What is wrong with some manifests. Warnings count, and pod security gives its verdict on templates as those."""
    base = render("base")
    assert not kubectl("create", "-f-", objects=base.of("Namespace") + base.of("ServiceAccount")).returncode
    if _CRDS:
        assert not kubectl("create", "-f", os.path.abspath(_CRDS)).returncode
        assert not kubectl("wait", "--for=condition=Established", "crd", "--all").returncode

    def check(manifests):
        found, built_in = [], []
        for each in manifests:
            if module := _MODELS.get(each["apiVersion"]):
                try:
                    getattr(package(f"cloudcoil.models.{module}"), each["kind"]).model_validate(each, extra="forbid")
                except pydantic.ValidationError as error:
                    found.append(str(error))
            if _CRDS or not (module or each["kind"] == "LeaderWorkerSet"):
                built_in.append(each)
        for name, template in manifests.templates.items():
            metadata = template["metadata"] | {"name": name, "namespace": "tokenloom"}
            built_in.append(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
        flags = ("--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors")
        result = kubectl("apply", "-f-", *flags, objects=built_in)
        assert bool(result.returncode) == bool(result.stderr)
        return "".join([*found, result.stderr])

    return check


def test_the_manifests_are_valid_and_meet_restricted_pod_security(complaints, manifests):
    assert complaints(manifests) == ""


def test_split_roles_are_valid_too(complaints):
    assert complaints(render("overlays/gpu", ("split", "prefill-autoscaling"))) == ""


_CONTAINER = "spec.template.spec.containers.0"


@pytest.mark.parametrize(
    ("overlay", "kind", "place", "field", "value", "complaint"),
    [
        ("cpu", "Deployment", _CONTAINER, "livenesProbe", {}, "livenesProbe"),
        ("cpu", "Deployment", f"{_CONTAINER}.readinessProbe.grpc", "port", "grpc", "port"),
        ("cpu", "Deployment", f"{_CONTAINER}.securityContext", "allowPrivilegeEscalation", True, "PodSecurity"),
        ("cpu", "PodDisruptionBudget", "spec", "minAvailable", 1, "cannot be both set"),
        ("cpu", "ScaledObject", "spec", "minReplicasCount", 1, "minReplicasCount"),
        ("cpu", "PodMonitor", "spec.podMetricsEndpoints.0", "intervall", "1s", "intervall"),
        ("istio", "PeerAuthentication", "spec.mtls", "mode", "STRIKT", "STRIKT"),
        ("istio", "VirtualService", "spec.http.0.retries", "atempts", 1, "atempts"),
        ("multi-node", "LeaderWorkerSet", "spec.leaderWorkerTemplate.workerTemplate.spec", "volume", [], "volume"),
    ],
)
def test_a_mistake_is_rejected(complaints, overlay, kind, place, field, value, complaint):
    manifests = copy.deepcopy(render(f"overlays/{overlay}"))
    target = manifests.of(kind)[0]
    for key in place.split("."):
        target = target[int(key) if key.isdecimal() else key]
    target[field] = value
    assert complaint in complaints(manifests)
