"""Downloads, from a stand-in for the hub that can fail."""

import hashlib
import http.server
import threading

import pytest

from tests.support.servers import Server, error_line, run_command

ANY_PORTS = ("--port=0", "--http-port=0")


@pytest.fixture
def hub(tiny, tmp_path):
    """Holds the tiny model as some/tiny. `failing` maps the end of a path to the status to answer with."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(self.path)
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            file, commit = (
                tiny / name.removeprefix(server.subfolder),
                ("d" if revision in ("v2", "d" * 40) else "c") * 40,
            )
            status = next((status for end, status in server.failing.items() if self.path.endswith(end)), None)
            status = 429 if len(server.asked) <= server.refusals else status
            missing = "RepoNotFound" if "/some/tiny/" not in self.path else None if file.is_file() else "EntryNotFound"
            if revision not in ("main", "v2", commit):
                missing = "RevisionNotFound"
            elif not name.startswith(server.subfolder):
                missing = "EntryNotFound"
            if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
                missing = "GatedRepo"
            body = b"" if status or missing else file.read_bytes()
            self.send_response(status or (403 if missing == "GatedRepo" else 404 if missing else 200))
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({"X-Error-Code": missing} if missing and not status else {})).items():
                self.send_header(name, str(value))
            if server.reason:
                self.send_header("X-Error-Message", server.reason)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failing, server.asked, server.subfolder, server.token = {}, [], "", None
        server.reason = ""
        server.refusals = 0  # of the first requests, as too many
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_that_the_hub_lacks_gives_one_clear_line(hub):
    result = run_command("serve", "nobody/nothing", *ANY_PORTS, env=hub.environment)
    assert "'nobody/nothing' is not a folder, and the hub has no such model" in error_line(result)


@pytest.mark.parametrize(
    ("failing", "token", "reason", "complaint"),
    [
        ({"": 401}, None, "Invalid credentials in Authorization header", "HTTP 401: {}; check that the token"),
        ({"": 403}, None, "This token may not read gated repositories", "HTTP 403: {}; check that the token"),
        ({}, "hf_other", "Your request awaits a review", "some/tiny is gated (HTTP 403: {})"),
    ],
    ids=["401", "403", "gated"],
)
def test_the_hubs_reason_for_a_refusal_is_shown(hub, failing, token, reason, complaint):
    hub.failing, hub.token, hub.reason = failing, token, reason
    assert complaint.format(reason) in error_line(run_command("plan", "some/tiny", env=hub.environment))


def test_a_downloaded_model_starts_unchanged_while_the_hub_is_down(hub, served):
    for failing in ({}, {"": 503}):
        hub.failing, hub.asked = failing, []
        with Server("serve", "some/tiny", "--device=cpu", env=hub.environment) as server:
            assert server.ready().client.list_models()[0].fingerprint == served.client.list_models()[0].fingerprint
            assert server.log.count("WARNING") == len(failing)
    assert len([path for path in hub.asked if "/some/tiny/" in path]) == 1


def test_a_first_download_waits_for_a_busy_hub(hub):
    hub.refusals = 2
    assert run_command("plan", "some/tiny", "--device=cpu", env=hub.environment).returncode == 0


def test_a_file_that_fails_to_download_is_not_taken_for_absent(hub):
    hub.failing = {"generation_config.json": 403}
    result = run_command("worker", "some/tiny", *ANY_PORTS, env=hub.environment)
    assert "cannot download generation_config.json of some/tiny" in error_line(result)

    hub.failing = {"": 503}
    result = run_command("worker", "some/tiny", *ANY_PORTS, env=hub.environment)
    assert "the download of some/tiny is incomplete, and the hub is out of reach" in error_line(result)


def test_a_gated_model_says_so_and_takes_a_token_that_no_child_shows(hub):
    hub.token = "hf_secret"
    assert "some/tiny is gated" in error_line(run_command("serve", "some/tiny", *ANY_PORTS, env=hub.environment))
    arguments = ("--hub-token=hf_secret", "--device=cpu", "--tensor-parallel-size=2")
    with Server("serve", "some/tiny", *arguments, env=hub.environment) as server:
        children = server.ready().process.children(recursive=True)
        assert "hf_secret" not in f"{[child.cmdline() for child in children]} {server.log}"


def test_a_revision_and_subfolder_download_to_the_given_folder_and_then_start_offline(hub, served, tmp_path):
    hub.subfolder, arguments = "a/b/", ["--revision=v2", "--subfolder=a/b", f"--download-dir={tmp_path / 'own'}"]
    for more in ([], ["--offline"]):
        hub.asked = []
        with Server("serve", "some/tiny", "--device=cpu", *arguments, *more, env=hub.environment) as server:
            assert server.ready().client.list_models()[0].fingerprint == served.client.list_models()[0].fingerprint
            assert ("WARNING" in server.log, not hub.asked) == (False, bool(more))
    assert [path.parents[2].name for path in tmp_path.rglob("model.safetensors")] == ["d" * 40]
    assert not list(tmp_path.glob("hub/models*"))


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--revision=v3", "--revision is 'v3', which some/tiny does not have"),
        ("--subfolder=nowhere", "some/tiny has no nowhere/config.json"),
        ("--subfolder=../up", "cannot look for ../up/config.json of some/tiny"),
        ("--tokenizer=some/tiny.git", "cannot look for tokenizer_config.json of some/tiny.git"),
        ("--variant=fp8", "has no weights: none of model.fp8.safetensors,"),
        ("--offline", "neither a folder nor in the download cache"),
    ],
)
def test_a_wrong_hub_option_gives_one_clear_line(hub, flag, complaint):
    assert complaint in error_line(run_command("worker", "some/tiny", flag, *ANY_PORTS, env=hub.environment))
