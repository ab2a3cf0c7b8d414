"""Every query of the dashboard, the alerts and the autoscaler, put to a real Prometheus that scraped a fleet."""

import http.client
import json
import math
import re
import subprocess
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest
import yaml

from tests.support.manifests import K8S, render
from tests.support.pods import MODEL, Cluster
from tests.support.ports import free_ports
from tests.support.servers import ENDLESS, eventually
from tests.support.tools import tool
from tokenloom.client import Client
from tokenloom.errors import ResourceExhaustedError, UnavailableError

_DASHBOARD = json.loads((K8S / "components/monitoring/dashboard.json").read_text())
_TARGETS = {
    f"{panel['title']}: {target['refId']}": target
    for panel in _DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
_VARIABLES = {"$namespace": "tokenloom", "$model": ".*", "$__rate_interval": "5m"}
_SELECTOR = re.compile(r"\b(?:tokenloom_\w+|process_\w+|up)\b(?:\{[^}]*\})?|\{__name__[^}]*\}")


class Prometheus:
    def __init__(self, cluster):
        """Scrapes the pods that the PodMonitor selects, with the labels that the operator would give them."""
        [monitor], [rules] = (cluster.manifests.of(kind) for kind in ("PodMonitor", "PrometheusRule"))
        [endpoint], selected = (
            monitor["spec"]["podMetricsEndpoints"],
            cluster.manifests.selected(monitor["spec"]["selector"]),
        )
        targets = [
            {
                "targets": [pod.address(endpoint["port"])],
                "labels": {
                    "namespace": monitor["metadata"]["namespace"],
                    "pod": pod.name,
                    "job": cluster.manifests.templates[pod.template]["metadata"]["labels"][monitor["spec"]["jobLabel"]],
                },
            }
            for pod in cluster.pods
            if pod.template in selected
        ]
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [
                {"job_name": "pods", "static_configs": targets, "authorization": {"credentials": "for-prometheus"}}
            ],
        }
        (cluster.folder / "rules.yaml").write_text(yaml.safe_dump(rules["spec"]))
        (cluster.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self.manifests, [self._port] = cluster.manifests, free_ports(1)
        flags = (
            f"--web.listen-address=127.0.0.1:{self._port}",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
        )
        process = psutil.Popen([tool("prometheus"), *flags], cwd=cluster.folder, stderr=subprocess.DEVNULL)
        cluster.enter_context(process)
        cluster.callback(process.kill)
        self.calm = self.busy = None  # two moments of the fleet's life
        self.declared = ()  # the metrics that it had, with or without series

    def get(self, path, **parameters):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=10)) as connection:
            connection.request("GET", f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
            reply = json.load(connection.getresponse())
        assert reply["status"] == "success", reply
        return reply["data"]

    def query(self, text, at=None):
        for variable, value in _VARIABLES.items():
            text = text.replace(variable, value)
        return self.get("query", query=text, time=at or time.time())["result"]

    def wait_for(self, text):
        def answered():
            time.sleep(0.2)
            with suppress(OSError, json.JSONDecodeError):  # it is still starting
                return self.query(text)

        eventually(answered)
        return time.time()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, tiny):
    """Its fleet has served, filled its queue, moved streams off a killed worker, and then lost the other too."""
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "keys").mkdir()
    (folder / "keys/keys").write_text("a-key-for-this-test name=team\nfor-prometheus metrics=all\n")
    small = {"TOKENLOOM_MODEL": MODEL, "TOKENLOOM_THREADS": "1", "TOKENLOOM_MAX_BATCH_SIZE": "4"}
    manifests = render("overlays/cpu", ["api-keys"], **small)
    with Cluster(manifests, folder, tiny, {"tokenloom-api-keys": folder / "keys"}) as cluster:
        workers = [cluster.start("tokenloom-worker") for _ in range(2)]
        router = cluster.start("tokenloom-router", injected={"TOKENLOOM_WORKER_WAIT": "1", "TOKENLOOM_MAX_QUEUE": "0"})
        server = Prometheus(cluster)
        for pod in cluster.pods:
            pod.ready()
        server.wait_for(
            "tokenloom_router_workers_ready == 2 and on () count(tokenloom_worker_prompt_tokens_total) == 2"
        )
        client = cluster.enter_context(Client(router.address(), api_key="a-key-for-this-test"))
        for served in (1, 2, 3):  # a rate needs a counter to grow between two scrapes
            client.generate("A prefix that is longer than a block. " * 4, max_tokens=8, ignore_eos=True)
            server.calm = server.wait_for(f'tokenloom_router_requests_total{{outcome="ok"}} == {served}')
        server.declared = server.get("metadata")

        streams = [client.stream(**ENDLESS | {"prompt": str(index)}) for index in range(4)]
        with ThreadPoolExecutor(len(streams)) as pool:
            endings = [pool.submit(list, stream) for stream in streams]
            try:
                server.wait_for(
                    "count(tokenloom_worker_requests_running > 0) == 2 and on () tokenloom_router_requests_running == 4"
                )
                with pytest.raises(ResourceExhaustedError):
                    client.generate(**ENDLESS, n=8)
                workers[0].main.kill()
                server.busy = server.wait_for("increase(tokenloom_router_failover_pause_seconds_count[5m]) > 0")
            finally:
                workers[1].main.kill()
        assert all(isinstance(ending.exception(), UnavailableError) for ending in endings)
        server.wait_for('ALERTS{alertname="TokenloomFailoverFailed"}')
        yield server


@pytest.mark.parametrize("name", _TARGETS)
def test_a_panels_query_has_data_and_the_labels_of_its_legend(prometheus, name):
    series = prometheus.query(_TARGETS[name]["expr"], prometheus.busy)
    assert any(math.isfinite(float(each["value"][1])) for each in series)
    assert all(
        label in each["metric"] for each in series for label in re.findall(r"{{(\w+)}}", _TARGETS[name]["legendFormat"])
    )


def test_the_dashboards_variables_have_values(prometheus):
    found = {}
    for variable in _DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            found[variable["name"]] = {each["metric"].get(label) for each in prometheus.query(selector)} - {None}
    assert found == {"namespace": {"tokenloom"}, "model": {MODEL}}


def test_every_alert_evaluates_over_series_that_exist(prometheus):
    [group] = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    selectors = {selector for rule in group["rules"] for selector in _SELECTOR.findall(rule["query"])}
    assert len(selectors) >= len(group["rules"])
    missing = {each for each in selectors if not prometheus.query(each, prometheus.busy) + prometheus.query(each)}
    # It has a series only for an op that failed its check.
    assert missing == {"tokenloom_worker_op_fallback"}
    assert "tokenloom_worker_op_fallback" in prometheus.declared


def test_alerts_are_quiet_while_all_is_well_and_notice_the_loss_of_every_worker(prometheus):
    assert prometheus.query("ALERTS", prometheus.calm) == []
    for alert in ("TokenloomNoWorker", "TokenloomFailoverFailed"):
        prometheus.wait_for(f'ALERTS{{alertname="{alert}", namespace="tokenloom"}}')


def test_each_trigger_of_the_autoscaler_gets_one_number(prometheus):
    [scaler] = prometheus.manifests.of("ScaledObject")
    values = {}
    for trigger in scaler["spec"]["triggers"]:
        [series] = prometheus.query(trigger["metadata"]["query"])
        values[trigger["name"]] = float(series["value"][1])
    assert values["queue"] >= 0
    assert values["running"] > 0
