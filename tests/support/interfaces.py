"""What programs may rely on, as one fact a line. A fact that is gone is a breaking change; a new one is not.

To store today's facts: .venv/bin/python -m tests.support.interfaces
"""

import contextlib
import http.client
import importlib
import inspect
import re
import sys
import tempfile
from pathlib import Path

import msgspec.inspect
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import Server
from tests.support.vision import save_vision
from tokenloom import client, errors, tls
from tokenloom.cli.main import commands
from tokenloom.client import Client
from tokenloom.config.flags import options_of
from tokenloom_router.frontends.anthropic import bodies as anthropic
from tokenloom_router.frontends.openai import bodies
from tokenloom_router.frontends.responses import bodies as responses
from tokenloom_router.frontends.retrieval import bodies as retrieval

ROOT = Path(__file__).parents[2]
BASELINE = ROOT / "tests/stored/interfaces.txt"
BODIES = {
    "/v1/completions": bodies.Completion,
    "/v1/chat/completions": bodies.Chat,
    "/tokenize": bodies.Tokenize,
    "/detokenize": bodies.Detokenize,
    **dict.fromkeys(("/v1/responses", "/v1/responses/input_tokens"), responses.Create),
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), anthropic.Create),
    "/v1/embeddings": retrieval.Embeddings,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank"), retrieval.Rerank),
}


def proto_files():
    for path in sorted((ROOT / "shared").rglob("*_pb2.py")):
        module = importlib.import_module(".".join(path.relative_to(ROOT / "shared").with_suffix("").parts))
        yield FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def proto_facts(file):
    for service in file.service:
        for rpc in service.method:
            takes = "stream " * rpc.client_streaming + rpc.input_type[1:]
            gives = "stream " * rpc.server_streaming + rpc.output_type[1:]
            yield f"rpc {file.package}.{service.name}/{rpc.name} takes {takes}, gives {gives}"
    yield from _type_facts(file.package, file.message_type, file.enum_type)


def _type_facts(scope, messages, enums):
    yield from (f"enum {scope}.{enum.name}.{each.name} = {each.number}" for enum in enums for each in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name[1:] or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in {message.oneof_decl[field.oneof_index].name}"
            yield f"field {name}.{field.name} = {field.number}: {kind}"
        yield from _type_facts(name, message.nested_type, message.enum_type)


def body_facts(path, body):
    return _value_facts(f"body {path} $", msgspec.inspect.type_info(body))


def _value_facts(place, kind):
    """By the place in the JSON and not by class, and with a line for each alternative, so that a new one only adds."""
    name = type(kind).__name__.removesuffix("Type").lower()
    if name == "union":
        yield from (fact for each in kind.types for fact in _value_facts(place, each))
    elif name == "literal":
        yield from (f"{place} takes {value!r}" for value in kind.values)
    elif name == "struct":
        needed = sorted(each.encode_name for each in kind.fields if each.required)
        yield f"{place} needs {', '.join(needed) or 'nothing'}"
        if not kind.forbid_unknown_fields:
            yield f"{place} ignores unknown fields"
        yield from (fact for each in kind.fields for fact in _value_facts(f"{place}.{each.encode_name}", each.type))
    else:
        yield f"{place} takes {name}"
        if inner := getattr(kind, "item_type", None) or getattr(kind, "value_type", None):
            yield from _value_facts(f"{place}[]", inner)


def flag_facts(known):
    for name, command in known.items():
        yield f"command {name}"
        for option in (option for group in command.groups for option in options_of(group)):
            kind = {bool: "a switch", tuple: "a list"}.get(type(option.default), "a value")
            yield f"flag {name} {option.flag} is {kind}, also from {option.variable}"
            yield from (f"flag {name} {option.flag} takes {choice}" for choice in _choices(option))


def _choices(option):
    """As its refusal lists them."""
    try:
        option.parse("?")
    except ValueError as error:
        if listed := re.fullmatch(r"expected one of ([\w.-]+(, [\w.-]+)*)", str(error)):
            return listed[1].split(", ")
    return []


def python_facts(module):
    for name, kind in vars(module).items():
        if name.startswith("_") or not inspect.isclass(kind) or not kind.__module__.startswith(module.__name__):
            continue
        name = f"python {module.__name__}.{name}"
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:] if base.__module__ == module.__name__)
        yield from (f"{name} has {key}" for key in getattr(kind, "__annotations__", ()))
        yield name
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if not method.startswith("_") or method in ("__init__", "__enter__", "__aenter__"):
                yield from _signature_facts(f"{name}.{method}", function)


def _signature_facts(name, function):
    given = list(inspect.signature(function).parameters.values())[1:]
    named = [each for each in given if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    needed = ", ".join(each.name for each in named if each.default is each.empty) or "nothing"
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{name} {'is async and ' * is_async}needs {needed}"
    for place, each in enumerate(named):
        yield f"{name} takes {each.name}"
        if each.kind == each.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {each.name} in place {place}"


def metric_facts(text):
    for family in text_string_to_metric_families(text):
        if family.name.startswith("tokenloom_") and not family.name.endswith("_created"):
            yield f"metric {family.name} is a {family.type}"
            yield from (f"metric {family.name} has {label}" for sample in family.samples for label in sample.labels)


def scrape(vision_model, folder):
    """The metrics and the routes of a server with all that adds to them: images, adapters and keys."""
    (folder / "adapters").mkdir()
    (folder / "keys").write_text("a-key name=team")
    flags = ("--device=cpu", "--kv-cache-memory=4MiB", "--max-image-pixels=10000", "--api-keys-file", folder / "keys")
    with Server("serve", vision_model, *flags, "--adapter-dir", folder / "adapters") as server:
        with Client(server.ready().address, api_key="a-key") as keyed:
            keyed.generate("Hi", max_tokens=2)

        def call(method, path):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=60)) as own:
                own.request(method, path, headers={"Authorization": "Bearer a-key"})
                return (reply := own.getresponse()).read().decode(), reply.getheader("allow")

        paths = re.search(r'the paths are ([^"]+)', call("GET", "/none")[0])[1].split(", ")
        return call("GET", "/metrics")[0], {f"route {call('TRACE', path)[1]} {path}" for path in paths}


def all_facts(metrics, routes):
    protos = {fact for file in proto_files() for fact in proto_facts(file)}
    python = {fact for module in (client, errors, tls) for fact in python_facts(module)}
    posted = [route.removeprefix("route POST ") for route in routes if route.startswith("route POST ")]
    fields = {fact for path in posted for fact in body_facts(path, BODIES[path])}
    return protos | python | routes | fields | {*flag_facts(commands()), *metric_facts(metrics)}


def broken(facts, kinds=("",)):
    """The stored facts, of those that start with one of `kinds`, that no longer hold."""
    return [fact for fact in BASELINE.read_text().splitlines() if fact.startswith(kinds) and not _holds(fact, facts)]


def _holds(fact, facts):
    """What now needs nothing still takes what it once needed."""
    return fact in facts or re.sub(r" needs .*", " needs nothing", fact) in facts


def main():
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(None):  # the server's log
        (model := Path(name, "model")).mkdir()
        facts = all_facts(*scrape(save_vision(model, "idefics3").folder, Path(name)))
    if lost := broken(facts):
        sys.exit("\n".join(["These no longer hold. Restore them, or delete their lines to break the promise:", *lost]))
    BASELINE.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
    print(f"Stored {len(facts)} facts in {BASELINE.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
