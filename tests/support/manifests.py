"""The manifests as kustomize renders them, and the images as the Dockerfile declares them."""

import functools
import json
import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from tests.support.tools import tool

ROOT = Path(__file__).parents[2]
K8S = ROOT / "k8s"
OVERLAYS = sorted(path.name for path in (K8S / "overlays").iterdir())
NAME = "app.kubernetes.io/name"
EXTRAS = ("tls", "api-keys", "shared-cache")  # the components that no overlay has
SECRET_VALUES = {("tokenloom-worker-token", "token"): "a-token-for-this-test"}  # as docs/operate/kubernetes.md asks for


class Manifests(list):
    def of(self, kind):
        return [each for each in self if each["kind"] == kind]

    def one(self, kind, name):
        [found] = (each for each in self.of(kind) if each["metadata"]["name"] == name)
        return found

    @property
    def templates(self):
        """Every pod template by its name label, with the label that LeaderWorkerSet's controller would add."""
        found = [each["spec"]["template"] for each in self.of("Deployment")]
        for group in self.of("LeaderWorkerSet"):
            for role in ("leaderTemplate", "workerTemplate"):
                found.append(template := group["spec"]["leaderWorkerTemplate"][role])
                template["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/name"] = group["metadata"]["name"]
        return {template["metadata"]["labels"][NAME]: template for template in found}

    def selected(self, selector):
        """The names of the templates that a label selector takes."""
        allowed = {key: [value] for key, value in selector.get("matchLabels", {}).items()}
        for expression in selector.get("matchExpressions", ()):
            assert expression["operator"] == "In"
            allowed[expression["key"]] = expression["values"]
        return {
            name
            for name, template in self.templates.items()
            if all(template["metadata"]["labels"].get(key) in values for key, values in allowed.items())
        }

    def launch(self, name, injected=None):
        """The command line and the variables of a template's container, by the kubelet's rules."""
        [container] = self.templates[name]["spec"]["containers"]
        image, variables = images()[container["image"].partition(":")[0]], dict(injected or {})

        def expand(text):
            for key, value in variables.items():
                text = text.replace(f"$({key})", value)
            assert "$(" not in text
            return text

        for source in container.get("envFrom", ()):
            variables |= self.one("ConfigMap", source["configMapRef"]["name"])["data"]
        for entry in container.get("env", ()):
            if "value" in entry:
                variables[entry["name"]] = expand(entry["value"])
            elif not (reference := entry["valueFrom"]["secretKeyRef"]).get("optional"):
                variables[entry["name"]] = SECRET_VALUES[reference["name"], reference["key"]]
        line = [*container.get("command", image.entrypoint), *container["args"]]
        return [expand(word) for word in line], image.variables | variables


def render(folder, components=(), **worker_variables):
    """A folder of k8s/, under a kustomization such as a user would put on top."""
    with tempfile.TemporaryDirectory() as top:
        literals = [f"{key}={value}" for key, value in worker_variables.items()]
        kustomization = {
            "namespace": "tokenloom",
            "resources": [os.path.relpath(K8S / folder, top)],
            "components": [os.path.relpath(K8S / "components" / name, top) for name in components],
            "configMapGenerator": [{"name": "tokenloom-worker", "behavior": "merge", "literals": literals}],
        }
        Path(top, "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
        source = top if components or literals else K8S / folder
        result = subprocess.run([tool("kubectl"), "kustomize", source], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return Manifests(yaml.safe_load_all(result.stdout))


@dataclass(frozen=True)
class Image:
    entrypoint: tuple = ()
    variables: dict = field(default_factory=dict)
    user: str = "root"


@functools.cache
def images():
    """Each stage of the Dockerfile, by the name that the manifests have for it."""
    stages, name = {}, None
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        match line.split(maxsplit=1):
            case ["FROM", rest]:
                parent, _, name = rest.split()
                stages[name] = stages.get(parent, Image())
            case ["ENV", rest]:
                added = dict(pair.split("=", 1) for pair in shlex.split(rest))
                stages[name] = replace(stages[name], variables=stages[name].variables | added)
            case ["ENTRYPOINT", rest]:
                stages[name] = replace(stages[name], entrypoint=tuple(json.loads(rest)))
            case ["USER", rest]:
                stages[name] = replace(stages[name], user=rest)
    return {f"tokenloom-{name}": image for name, image in stages.items()}
