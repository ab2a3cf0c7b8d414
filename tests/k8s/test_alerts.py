"""promtool reads the rules, and finds that each alert fires on its own trouble alone."""

import subprocess

import pytest
import yaml

from tests.support.manifests import K8S
from tests.support.tools import tool

RULES = yaml.safe_load((K8S / "components/monitoring/alerts.yaml").read_text())["spec"]
_ALERTS = [rule for group in RULES["groups"] for rule in group["rules"]]
_MINUTES = 30

# For each series, its first value and its growth in a minute.
_HEALTHY = {
    'up{job="tokenloom-router"}': (1, 0),
    'tokenloom_router_cpu_seconds_total{process="0"}': (0, 40),
    'tokenloom_router_cpu_seconds_total{process="1"}': (0, 40),
    'tokenloom_router_workers_ready{pod="a"}': (2, 0),
    'tokenloom_router_workers_ready{pod="b"}': (2, 0),
    'tokenloom_router_model_workers_ready{model="m"}': (2, 0),
    'tokenloom_router_requests_total{outcome="ok"}': (0, 1000),
    'tokenloom_router_requests_total{outcome="invalid_argument"}': (0, 300),
    'tokenloom_router_requests_total{outcome="unavailable"}': (0, 5),
    'tokenloom_router_requests_total{outcome="resource_exhausted"}': (0, 20),
    'tokenloom_router_time_to_first_token_seconds_bucket{le="5"}': (0, 990),
    'tokenloom_router_time_to_first_token_seconds_bucket{le="40"}': (0, 1000),
    'tokenloom_router_time_to_first_token_seconds_bucket{le="+Inf"}': (0, 1000),
    'tokenloom_router_failovers_failed_total{reason="poison"}': (7, 0),
    'tokenloom_router_workers_lost_total{reason="drained"}': (0, 1),
    'tokenloom_router_workers_lost_total{reason="closed"}': (9, 0),
    'tokenloom_worker_requests_total{model="m"}': (0, 1000),
    'tokenloom_worker_preemptions_total{model="m"}': (0, 50),
    'tokenloom_worker_reload_failing{file="tls"}': (0, 0),
}
_TROUBLES = {
    "TokenloomNoRouter": {'up{job="tokenloom-router"}': (0, 0)},
    "TokenloomNoWorker": {series: (0, 0) for series in _HEALTHY if "workers_ready" in series},
    "TokenloomModelHasNoWorker": {'tokenloom_router_model_workers_ready{model="other"}': (0, 0)},
    "TokenloomWorkersUnreachable": {'tokenloom_router_workers_ready{pod="b"}': (0, 0)},
    "TokenloomRequestsFail": {'tokenloom_router_requests_total{outcome="internal"}': (0, 20)},
    "TokenloomOverloaded": {'tokenloom_router_requests_total{outcome="resource_exhausted"}': (0, 100)},
    "TokenloomSlowFirstToken": {'tokenloom_router_time_to_first_token_seconds_bucket{le="5"}': (0, 900)},
    "TokenloomFailoverFailed": {'tokenloom_router_failovers_failed_total{reason="poison"}': (7, 1)},
    "TokenloomWorkersKeepFailing": {'tokenloom_router_workers_lost_total{reason="closed"}': (9, 0.2)},
    "TokenloomKvCacheThrashes": {'tokenloom_worker_preemptions_total{model="m"}': (0, 200)},
    "TokenloomRouterSaturated": {'tokenloom_router_cpu_seconds_total{process="1"}': (0, 57)},
    "TokenloomSlowKernels": {'tokenloom_worker_op_fallback{op="linear"}': (1, 0)},
    "TokenloomReloadFails": {'tokenloom_worker_reload_failing{file="tls"}': (1, 0)},
}


@pytest.fixture
def promtool(tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))

    def run(*arguments):
        result = subprocess.run([tool("promtool"), *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_the_rules_are_well_formed(promtool):
    promtool("check", "rules", "--lint-fatal", "rules.yaml")


@pytest.mark.parametrize("alert", [None, *(rule["alert"] for rule in _ALERTS)])
def test_an_alert_fires_on_its_trouble_and_no_other_does(promtool, tmp_path, alert):
    series = [
        {"series": name.replace("{", '{namespace="tokenloom",'), "values": f"{first}+{growth}x{_MINUTES}"}
        for name, (first, growth) in (_HEALTHY | (_TROUBLES[alert] if alert else {})).items()
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{_MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [case]}))
    promtool("test", "rules", "test.yaml")
