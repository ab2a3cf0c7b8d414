"""Runs the manifests' pods as real processes, each in a sandbox that has a container's rules.

A pod's process is PID 1, has the manifest's user id, and can write only to the manifest's volumes. This checkout
stands in for the image. Where a pod would have a network of its own, it gets a loopback address of its own.
"""

import contextlib
import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.manifests import ROOT
from tests.support.servers import eventually
from tests.support.tools import tool

MODEL = "/models/tiny"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", sys.base_prefix, sys.prefix, ROOT)


class Cluster(contextlib.ExitStack):
    """Starts pods, and gives them the DNS names of headless Services. `secrets` has a folder for each Secret."""

    def __init__(self, manifests, folder, model, secrets=None):
        super().__init__()
        self.manifests, self.folder, self.model, self.secrets = manifests, folder, model, secrets or {}
        self.pods = []
        self._network, self._hosts = f"127.{random.randrange(16, 250)}.{random.randrange(256)}", itertools.count(1)
        (folder / "etc").mkdir()
        (folder / "etc/nsswitch.conf").write_text("hosts: files\n")
        (folder / "etc/host.conf").write_text("multi on\n")

    def start(self, template, name=None, injected=None):
        host = next(self._hosts)
        self.pods.append(pod := Pod(self, template, name or f"{template}-{host}", f"{self._network}.{host}"))
        self._publish()
        pod.start(injected)
        self.callback(pod.kill)
        return pod

    def delete(self, pod):
        """As the kubelet does it, but for the preStop sleep. Returns the exit status."""
        pod.main.send_signal(signal.SIGTERM)
        status = pod.sandbox.wait(min(pod.spec["terminationGracePeriodSeconds"], 120))
        self.pods.remove(pod)
        self._publish()
        return status

    def _publish(self):
        lines = ["127.0.0.1 localhost", *(f"{pod.ip} {pod.name}" for pod in self.pods)]
        for service in self.manifests.of("Service"):
            if service["spec"].get("clusterIP") == "None":
                assert service["spec"]["publishNotReadyAddresses"]
                members = self.manifests.selected({"matchLabels": service["spec"]["selector"]})
                lines += [f"{pod.ip} {service['metadata']['name']}" for pod in self.pods if pod.template in members]
        (self.folder / "hosts").write_text("\n".join(lines) + "\n")
        (self.folder / "hosts").replace(self.folder / "etc/hosts")


class Pod:
    def __init__(self, cluster, template, name, ip):
        self.template, self.name, self.ip = template, name, ip
        self.spec = cluster.manifests.templates[template]["spec"]
        [self.container] = self.spec["containers"]
        self._cluster = cluster
        self.folder = cluster.folder / name

    def start(self, injected):
        line, variables = self._cluster.manifests.launch(self.template, injected)
        assert variables["TOKENLOOM_HOST"] == "0.0.0.0"
        variables |= {"TOKENLOOM_HOST": self.ip, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        user = self.spec["securityContext"]
        sandbox = [
            *(tool("bwrap"), "--die-with-parent", "--unshare-pid", "--as-pid-1", "--cap-drop", "ALL"),
            *("--unshare-user", "--uid", user["runAsUser"], "--gid", user["runAsGroup"]),
            *("--unshare-uts", "--hostname", self.name, "--proc", "/proc", "--dev", "/dev", "--chdir", "/"),
            *("--ro-bind", self._cluster.folder / "etc", "/etc", "--ro-bind", self._cluster.model, MODEL),
            *self._mounts(),
            *(word for path in _SYSTEM for word in ("--ro-bind-try", path, path)),
            *(("--remount-ro", "/") if self.container["securityContext"]["readOnlyRootFilesystem"] else ()),
        ]
        self.folder.mkdir(exist_ok=True)
        with (self.folder / "log").open("a") as log:
            self.sandbox = psutil.Popen([*map(str, sandbox), *line], env=variables, stdout=log, stderr=log)

    def _mounts(self):
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", ())}
        for mount in self.container.get("volumeMounts", ()):
            volume = volumes[mount["name"]]
            if "secret" in volume:
                source = self._cluster.secrets[volume["secret"]["secretName"]]
            else:
                shared = "persistentVolumeClaim" in volume
                source = (self._cluster.folder if shared else self.folder) / mount["name"]
                os.makedirs(source, exist_ok=True)
            yield from ("--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"])

    @property
    def main(self):
        [process] = eventually(self.sandbox.children)
        return process

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def address(self, port="grpc"):
        [number] = (each["containerPort"] for each in self.container["ports"] if each["name"] == port)
        return f"{self.ip}:{number}"

    def probe(self, kind):
        probe = self.container[f"{kind}Probe"]
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        request = health_pb2.HealthCheckRequest(service=probe["grpc"]["service"])
        with grpc.insecure_channel(f"{self.ip}:{probe['grpc']['port']}", options) as channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=probe["timeoutSeconds"])
            except grpc.RpcError:
                return False
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    def ready(self):
        def started():
            assert all(pod.sandbox.poll() is None for pod in self._cluster.pods), "a pod has exited"
            time.sleep(0.1)
            return self.probe("startup")

        eventually(started, 180)
        eventually(lambda: self.probe("readiness") and self.probe("liveness"), 15)
        return self

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self.sandbox.children(), self.sandbox):
                process.kill()
        self.sandbox.wait()
        print(f"{self.name}:\n{self.log[-4000:]}")  # pytest shows it if the test failed
