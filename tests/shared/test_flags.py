import argparse
import shlex

import pytest

from tokenloom.cli.main import commands
from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import add_flags, read_flags, to_arguments
from tokenloom.config.process import ProcessOptions
from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.errors import StartupError
from tokenloom.sizes import format_size, parse_size


def parse(group, *arguments, **environment):
    parser = argparse.ArgumentParser()
    add_flags(parser, group)
    return read_flags(group, parser.parse_args(arguments), environment)


def test_a_flag_beats_its_variable_which_beats_the_default():
    assert parse(RouterOptions).port == 50051
    assert parse(RouterOptions, TOKENLOOM_PORT="7").port == 7
    assert parse(RouterOptions, "--port", "0", TOKENLOOM_PORT="7").port == 0


def test_variables_that_kubernetes_injects_for_a_service_are_ignored():
    injected = {"TOKENLOOM_PORT": "tcp://10.0.0.7:50051", "TOKENLOOM_HTTP_PORT": "tcp://10.0.0.8:80"}
    injected |= {"TOKENLOOM_ROUTER_PORT": "tcp://10.0.0.9:50051", "TOKENLOOM_SERVICE_PORT": "50052"}
    assert parse(RouterOptions, **injected) == RouterOptions()


def test_lists_and_switches_can_come_from_variables():
    options = parse(FleetOptions, TOKENLOOM_WORKER="a:1, dns:///b.svc:2,[::1]:3", TOKENLOOM_WORKER_METRICS="True")
    assert options == FleetOptions(("a:1", "dns:///b.svc:2", "[::1]:3"), True)


def test_options_reach_a_child_process_unchanged():
    engine = EngineOptions(model="a b", dtype="float16", kv_cache_memory=5 << 30, prefix_cache=False, threads=3)
    fleet = FleetOptions(("a:1", "b:2"), True)
    assert parse(EngineOptions, *to_arguments(engine), TOKENLOOM_PREFIX_CACHE="1") == engine
    assert parse(FleetOptions, *to_arguments(fleet)) == fleet


@pytest.mark.parametrize(
    ("group", "name"),
    [
        *((RouterOptions, name) for name in ("API_KEY", "API_KEYS_FILE")),
        *((ProcessOptions, name) for name in ("TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA", "WORKER_TOKEN")),
        (FleetOptions, "WORKER_TLS_CA"),
    ],
)
def test_an_empty_variable_or_flag_does_not_turn_a_protection_off(group, name):
    with pytest.raises(StartupError, match=f"TOKENLOOM_{name} is empty"):
        parse(group, **{f"TOKENLOOM_{name}": ""})
    with pytest.raises(StartupError):
        parse(group, f"--{name.lower().replace('_', '-')}=")


def test_an_error_does_not_show_a_secret():
    with pytest.raises(StartupError, match="--api-key is not valid: expected printable ASCII"):
        parse(RouterOptions, "--api-key", "two words")


def test_origins_are_read_in_the_form_that_browsers_send():
    options = parse(RouterOptions, TOKENLOOM_ALLOWED_ORIGINS="HTTPS://Chat.Example:443/, http://localhost:8080")
    assert options.allowed_origins == ("https://chat.example", "http://localhost:8080")
    with pytest.raises(StartupError, match="expected a scheme and a host"):
        parse(RouterOptions, "--allowed-origins", "localhost:3000")


def test_every_example_in_the_help_is_a_valid_command_line():
    for command in commands().values():
        add_flags(parser := argparse.ArgumentParser(), *command.groups)
        for example in command.examples:
            given = parser.parse_args(shlex.split(example.partition(" > ")[0]))
            assert all(isinstance(read_flags(group, given, {}), group) for group in command.groups)


def test_a_bad_value_is_reported_with_where_it_came_from():
    with pytest.raises(StartupError, match="--port is '70000': expected a whole number from 0 to 65535"):
        parse(RouterOptions, "--port", "70000")
    with pytest.raises(StartupError, match="TOKENLOOM_WORKER_WAIT is 'nan'"):
        parse(RouterOptions, TOKENLOOM_WORKER_WAIT="nan")


@pytest.mark.parametrize(
    ("text", "size"), [("4GiB", 4 << 30), ("4Gi", 4 << 30), ("1.5 gb", 1_500_000_000), ("64M", 64_000_000), ("12", 12)]
)
def test_sizes_are_read_as_kubernetes_reads_them(text, size):
    assert parse_size(text) == size


def test_sizes_are_shown_in_binary_units():
    assert [format_size(size) for size in (12, 1536, 5 << 30)] == ["12 B", "1.5 KiB", "5 GiB"]
