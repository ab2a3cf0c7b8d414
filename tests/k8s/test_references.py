"""What no schema can see: that the manifests agree with each other, with the Dockerfile and with the options."""

import argparse
import re
from importlib import metadata

import pytest

from tests.support.manifests import images
from tokenloom.cli.main import commands
from tokenloom.config.flags import add_flags, options_of, read_flags
from tokenloom.sizes import parse_size
from tokenloom_router.pipeline import constraints as grammars

_GROUP = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "0", "LWS_LEADER_ADDRESS": "leader"}
ROUTER, WORKER = "tokenloom-router", "tokenloom-worker"
_PARAMETERS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.135e9,
    "Qwen/Qwen2.5-7B-Instruct": 7.62e9,
    "Qwen/Qwen2.5-72B-Instruct": 72.7e9,
}


def settings(manifests, name):
    """The options of a template's process. A variable that is no option's would be ignored, so it fails here."""
    line, variables = manifests.launch(name, _GROUP)
    command, *arguments = line[line.index("tokenloom") + 1 :]
    groups, parser = commands()[command].groups, argparse.ArgumentParser(allow_abbrev=False)
    declared = {option.variable for group in groups for option in options_of(group)}
    assert {key for key in variables if key.startswith("TOKENLOOM_")} <= declared
    add_flags(parser, *groups)
    given = parser.parse_args(arguments)
    return {key: value for group in groups for key, value in vars(read_flags(group, given, variables)).items()}


def container(manifests, name):
    return manifests.templates[name]["spec"]["containers"][0]


@pytest.mark.parametrize("name", [ROUTER, WORKER])
def test_ports_and_probes_are_those_that_the_process_opens(manifests, name):
    options, declared = settings(manifests, name), container(manifests, name)
    ports = {port["name"]: port["containerPort"] for port in declared["ports"]}
    assert ports == {"grpc": options["port"], "http": options["http_port"]}
    probed = {declared[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")}
    assert probed == {options["health_port"]}


def test_a_drain_ends_within_the_grace_period_and_before_sidecar_or_torchrun_end_it(manifests):
    for name, template in manifests.templates.items():
        options, declared = settings(manifests, name), container(manifests, name)
        sleep = declared["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in declared else 0
        needed = sleep + options.get("drain_delay", 0) + (options["drain_timeout"] or 1800) + 2
        others = re.findall(r"--shutdown-timeout=(\d+)", str(template))
        assert needed < min([template["spec"]["terminationGracePeriodSeconds"], *map(int, others)])
        assert ("sidecar.istio.io/inject" in str(template)) == ("EXIT_ON_ZERO_ACTIVE_CONNECTIONS" in str(template))


def test_workers_ask_for_what_routers_show_and_trust_the_network_only_in_a_mesh(manifests):
    router, worker = settings(manifests, ROUTER), settings(manifests, WORKER)
    assert router["worker_token"] == worker["worker_token"]
    assert bool(router["worker_tls_cert"]) == bool(worker["tls_client_ca"])
    assert worker["trust_network"] == bool(manifests.of("PeerAuthentication"))
    assert worker["worker_token"] or worker["tls_client_ca"] or worker["trust_network"]


def test_the_model_is_pinned_to_a_commit_and_has_disk_for_its_download_and_its_converted_weights(manifests):
    options = settings(manifests, WORKER)
    assert re.fullmatch(r"[0-9a-f]{40}", options["revision"])
    download = 2 * _PARAMETERS[options["model"]]
    [claim] = manifests.of("PersistentVolumeClaim") or [None]
    requests = (claim["spec"] if claim else container(manifests, WORKER))["resources"]["requests"]
    assert parse_size(requests["storage" if claim else "ephemeral-storage"]) > download + min(download, 32 << 30)


def test_a_rollout_waits_as_long_as_a_start_may_take(manifests):
    for deployment in manifests.of("Deployment"):
        probe = container(manifests, deployment["metadata"]["name"])["startupProbe"]
        assert deployment["spec"]["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]


def test_a_routers_memory_limit_holds_its_grammar_compilers_at_theirs(manifests):
    limit = parse_size(container(manifests, ROUTER)["resources"]["limits"]["memory"])
    assert limit >= grammars._PROCESSES * grammars._MEMORY + parse_size("2Gi")


def test_images_are_this_version_of_the_dockerfiles_and_run_as_its_user(manifests):
    for name, template in manifests.templates.items():
        image, tag = container(manifests, name)["image"].split(":")
        assert tag == metadata.version("tokenloom")
        assert images()[image].user == "{runAsUser}:{runAsGroup}".format(**template["spec"]["securityContext"])
        assert container(manifests, name)["securityContext"]["readOnlyRootFilesystem"]


def test_a_worker_asks_for_as_many_gpus_as_it_has_ranks(manifests):
    options, declared = settings(manifests, WORKER), container(manifests, WORKER)
    gpus = declared.get("resources", {}).get("limits", {}).get("nvidia.com/gpu", 0)
    assert gpus == (options["tensor_parallel_size"] if options["device"] == "cuda" else 0)
    assert ("cuda" in declared["image"]) == bool(gpus)


def test_services_lead_to_the_right_pods_and_ports(manifests):
    [address] = settings(manifests, ROUTER)["worker"]
    host, port = address.removeprefix("dns:///").split(":")
    for service, name in (("tokenloom", ROUTER), (host, WORKER)):
        spec = manifests.one("Service", service)["spec"]
        assert manifests.selected({"matchLabels": spec["selector"]}) == {name}
        assert {each["targetPort"] for each in spec["ports"]} <= {
            each["name"] for each in container(manifests, name)["ports"]
        }
    assert int(port) == settings(manifests, WORKER)["port"]  # a headless Service maps no ports


def test_each_pod_has_one_disruption_budget(manifests):
    covered = [
        name for each in manifests.of("PodDisruptionBudget") for name in manifests.selected(each["spec"]["selector"])
    ]
    assert sorted(covered) == sorted(manifests.templates)


def test_autoscalers_have_a_target_that_leaves_the_count_to_them(manifests):
    for scaler in manifests.of("HorizontalPodAutoscaler") + manifests.of("ScaledObject"):
        reference = scaler["spec"]["scaleTargetRef"]
        target = manifests.one(reference["kind"], reference["name"])
        assert target["apiVersion"] == reference["apiVersion"]
        assert "replicas" not in target["spec"]


def test_only_routers_workers_and_its_own_group_may_call_a_worker(manifests):
    policies = [each["spec"] for each in manifests.of("NetworkPolicy")]
    assert set().union(*(manifests.selected(policy["podSelector"]) for policy in policies)) == set(manifests.templates)
    callers = set()
    for policy in policies:
        for rule in policy["ingress"] if WORKER in manifests.selected(policy["podSelector"]) else ():
            if {"port": "grpc"} in rule.get("ports", [{"port": "grpc"}]):
                callers |= set().union(*(manifests.selected(peer["podSelector"]) for peer in rule["from"]))
    assert callers == set(manifests.templates)


def test_istios_policies_name_pods_accounts_and_ports_that_exist(manifests):
    for policy in manifests.of("PeerAuthentication") + manifests.of("AuthorizationPolicy"):
        assert manifests.selected(policy["spec"]["selector"]) == {policy["metadata"]["name"]}
    for policy in manifests.of("AuthorizationPolicy"):
        [rule] = policy["spec"]["rules"]
        if policy["metadata"]["name"] == ROUTER:
            port = str(settings(manifests, ROUTER)["http_port"])
            assert rule["to"] == [{"operation": {"ports": [port], "notPaths": ["/metrics", "/health"]}}]
            continue
        accounts = (manifests.templates[name]["spec"]["serviceAccountName"] for name in (ROUTER, WORKER))
        principals = [f"*/ns/{policy['metadata']['namespace']}/sa/{account}" for account in accounts]
        assert rule["from"] == [{"source": {"principals": principals}}]
        assert rule["to"] == [{"operation": {"ports": [str(settings(manifests, WORKER)["port"])]}}]
