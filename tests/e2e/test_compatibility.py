"""Programs that were written against a release keep working. See docs/reference/compatibility.md."""

import types
from dataclasses import make_dataclass, replace

import msgspec
import pytest

from tests.support.interfaces import (
    all_facts,
    body_facts,
    broken,
    flag_facts,
    metric_facts,
    proto_facts,
    proto_files,
    python_facts,
    scrape,
)
from tokenloom import client
from tokenloom.cli.main import commands
from tokenloom.config.flags import one_of, option, options_of
from tokenloom_router.frontends.openai import bodies


@pytest.fixture(scope="module")
def scraped(idefics, tmp_path_factory):
    return scrape(idefics.folder, tmp_path_factory.mktemp("serving"))


def test_every_stored_rpc_field_route_flag_metric_and_client_call_is_still_there(scraped):
    assert broken(all_facts(*scraped)) == []


def named(entries, name):
    return next(each for each in entries if each.name == name)


def top_k(file):
    return named(named(file.message_type, "GenerateRequest").field, "top_k")


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda file: named(file.message_type, "GenerateRequest").field.add(name="new", number=999, type=9), None),
        (lambda file: named(file.message_type, "GenerateRequest").field.remove(top_k(file)), "top_k"),
        (lambda file: setattr(top_k(file), "number", 999), "top_k"),
        (lambda file: setattr(top_k(file), "name", "best_k"), "top_k"),
        (lambda file: setattr(top_k(file), "type", top_k(file).TYPE_FLOAT), "top_k"),
        (lambda file: setattr(top_k(file), "proto3_optional", False), "top_k"),
        (lambda file: setattr(named(file.service[0].method, "Tokenize"), "server_streaming", True), "/Tokenize"),
        (lambda file: setattr(named(file.enum_type, "FinishReason").value[1], "number", 9), "FINISH_REASON_STOP"),
    ],
    ids=["added", "removed", "renumbered", "renamed", "retyped", "no presence", "streamed", "enum"],
)
def test_a_change_to_a_proto_is_noticed_unless_it_only_adds(change, lost):
    change(file := named(proto_files(), "tokenloom/v1/inference.proto"))
    found = broken(set(proto_facts(file)), tuple(f"{kind} tokenloom.v1." for kind in ("rpc", "field", "enum")))
    assert [lost in fact for fact in found] == [True] * bool(lost)


@pytest.mark.parametrize(
    ("fields", "lost"),
    [
        ([("tokens", list[int | str]), ("skip_special_tokens", bool, False), ("new", int, 0)], []),
        ([("tokens", list[int])], ["$.skip_special_tokens takes bool"]),
        ([("tokens", list[str]), ("skip_special_tokens", bool, False)], ["$.tokens[] takes int"]),
        ([("tokens", list[int]), ("skip_special_tokens", bool)], ["$ needs tokens"]),
        ([("tokens", list[int], []), ("skip_special_tokens", bool, False)], []),
    ],
    ids=["added", "removed", "retyped", "required", "optional"],
)
def test_a_change_to_an_http_body_is_noticed_unless_it_only_adds(fields, lost):
    changed = msgspec.defstruct("Changed", fields, bases=(bodies.Addressed,), kw_only=True)
    found = broken(set(body_facts("/detokenize", changed)), "body /detokenize")
    assert found == [f"body /detokenize {fact}" for fact in lost]


def test_a_flag_or_a_choice_that_is_gone_is_noticed():
    router = commands()["router"]
    declared = {each.name: each for group in router.groups for each in options_of(group)}
    del declared["max_queue"]
    declared["log_format"] = replace(declared["log_format"], parse=one_of("text", "xml"))
    members = [(name, object, option(each.default, "", each.parse)) for name, each in declared.items()]
    changed = replace(router, groups=(make_dataclass("Changed", members),))
    assert broken(set(flag_facts({"router": changed})), "flag router") == [
        "flag router --log-format takes json",
        "flag router --max-queue is a value, also from TOKENLOOM_MAX_QUEUE",
    ]


def test_a_renamed_metric_or_label_is_noticed(scraped):
    renamed = scraped[0].replace("workers_known", "addresses").replace("rank=", "shard=")
    assert broken(set(metric_facts(renamed)), "metric") == [
        "metric tokenloom_router_workers_known is a gauge",
        "metric tokenloom_worker_weight_bytes has rank",
    ]


def test_a_client_call_that_needs_more_is_noticed():
    class Client(client.Client):
        __module__ = client.__name__

        def list_models(self, kind, *, timeout=None): ...

    changed = types.SimpleNamespace(__name__=client.__name__, Client=Client)
    assert broken(set(python_facts(changed)), "python tokenloom.client.Client.") == [
        "python tokenloom.client.Client.list_models needs nothing"
    ]
