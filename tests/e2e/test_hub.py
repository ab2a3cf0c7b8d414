"""Downloads, from a stand-in for the hub that can fail."""

import hashlib
import http.server
import json
import re
import threading

import pytest
from huggingface_hub import constants

from tests.support.checkpoints import oracle_logprobs
from tests.support.engines import engine_for
from tests.support.gguf_files import load_gguf_oracle, save_llama
from tests.support.plans import plan_for
from tests.support.servers import Server, error_line, eventually, joined, run_command
from tokenloom.cli.main import parse
from tokenloom.errors import StartupError
from tokenloom_worker.startup.engine import start_engine

ANY_PORTS = ("--port=0", "--http-port=0")


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """Holds the tiny model as some/tiny. `failing` maps the end of a path to the status to answer with."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(self.path)
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            file, commit = (
                server.folder / name.removeprefix(server.subfolder),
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
            if span := body and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                body, status = body[int(span[1]) : int(span[2]) + 1], 206
            self.send_response(status or (403 if missing == "GatedRepo" else 404 if missing else 200))
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({"X-Error-Code": missing} if missing and not status else {})).items():
                self.send_header(name, str(value))
            if server.reason:
                self.send_header("X-Error-Message", server.reason)
            self.end_headers()
            return body

        def do_GET(self):
            if not self.path.startswith("/api/models/some/tiny"):
                self.wfile.write(self.do_HEAD())
                return
            files = [{"rfilename": str(file.relative_to(server.folder))} for file in server.folder.rglob("*.*")]
            self.send_response(server.failing.get("", server.failing.get("/api", 200)))
            self.end_headers()
            self.wfile.write(json.dumps({"id": "some/tiny", "sha": "c" * 40, "siblings": files}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failing, server.asked, server.subfolder, server.token = {}, [], "", None
        server.reason, server.folder = "", tiny
        server.refusals = 0  # of the first requests, as too many
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        endpoint = server.environment["HF_ENDPOINT"]  # this process has read its variables already
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", server.environment["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["engine", pytest.param("command", marks=pytest.mark.slow)])
def refusal(request, hub):
    """Why a start with these arguments fails. A process takes seconds, so by default this one does the starting."""

    def refusal(command, *arguments):
        if request.param == "command":
            ports = ANY_PORTS if command == "worker" else ()
            return error_line(run_command(command, *arguments, *ports, env=hub.environment))
        _, (options, *_) = parse([command, *arguments])
        with pytest.raises(StartupError) as raised:
            start_engine(options)
        return str(raised.value)

    return refusal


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
def test_the_hubs_reason_for_a_refusal_is_shown(hub, refusal, failing, token, reason, complaint):
    hub.failing, hub.token, hub.reason = failing, token, reason
    assert complaint.format(reason) in refusal("plan", "some/tiny")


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


def test_a_file_that_fails_to_download_is_not_taken_for_absent(hub, refusal):
    hub.failing = {"generation_config.json": 403}
    assert "cannot download generation_config.json of some/tiny" in refusal("worker", "some/tiny")

    hub.failing = {"": 503}
    assert "the download of some/tiny is incomplete, and the hub is out of reach" in refusal("worker", "some/tiny")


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
def test_a_wrong_hub_option_gives_one_clear_line(refusal, flag, complaint):
    assert complaint in refusal("worker", "some/tiny", flag)


@pytest.fixture
def gguf_hub(hub, tmp_path):
    """The same hub with GGUF files, for engines in this process."""
    hub.folder = tmp_path / "repository"
    (hub.folder / "Q8_0").mkdir(parents=True)
    save_llama(hub.folder / "Q8_0/tiny-Q8_0.gguf", "Q8_0", 32, split_max_tensors=12)
    for name, kind in {"tiny-Q4_0": "Q4_0", "tiny-UD-Q4_0": "Q8_0", "mmproj-Q8_0": "F16"}.items():
        save_llama(hub.folder / f"{name}.gguf", kind, 32)
    hub.options = {"download_dir": str(tmp_path / "hub"), "hub_token": "hf_test", "max_model_len": 16, "threads": 1}
    return hub


def test_a_gguf_tag_is_planned_from_headers_then_downloads_its_parts_and_starts_without_the_hub(gguf_hub, tmp_path):
    local = engine_for(gguf_hub.folder / "Q8_0/tiny-Q8_0-00001-of-00002.gguf", **gguf_hub.options)
    assert plan_for("some/tiny:Q8_0", **gguf_hub.options).ranks[0].weights == local.weight_bytes[0]
    assert not list(tmp_path.glob("hub/**/*.gguf"))
    for gguf_hub.failing, offline in (({}, False), ({"": 503}, False), ({}, True)):
        gguf_hub.asked = []
        engine = engine_for("some/tiny:Q8_0", offline=offline, **gguf_hub.options)
        assert (engine.card.name, engine.card.fingerprint) == ("some/tiny:Q8_0", local.card.fingerprint)
    assert not gguf_hub.asked
    assert len(list(tmp_path.glob("hub/**/*.gguf"))) == 2


def test_a_gguf_tag_takes_the_plainest_match_and_a_files_name_needs_no_listing(gguf_hub):
    def size(model):
        return plan_for(model, **gguf_hub.options).ranks[0].weights

    assert size("some/tiny:q4_0") == size(gguf_hub.folder / "tiny-Q4_0.gguf") < size("some/tiny:UD-Q4_0")
    complaints = {
        "some/tiny": "has no config.json; if it has GGUF files, add the type that you want, as in some/tiny:Q4_K_M",
        "some/tiny:Q6_K": "name one of Q8_0/tiny-Q8_0-00001-of-00002.gguf, tiny-Q4_0.gguf, tiny-UD-Q4_0.gguf$",
        "some/tiny:other.gguf": "needs the file other.gguf, which is missing",
    }
    for model, complaint in complaints.items():
        with pytest.raises(StartupError, match=complaint):
            size(model)
    gguf_hub.failing = {"/api": 403}
    with pytest.raises(StartupError, match=r"name one, as in some/tiny:FILE\.gguf"):
        size("some/tiny:Q4_0")
    assert size("some/tiny:tiny-Q4_0.gguf") == size(gguf_hub.folder / "tiny-Q4_0.gguf")


@pytest.mark.slow
def test_a_gguf_tag_is_served_by_ranks_of_both_kinds(gguf_hub):
    ranks = ("--device=cpu", "--tensor-parallel-size=2", "--pipeline-parallel-size=2", "--dtype=float32")
    oracle = load_gguf_oracle(gguf_hub.folder / "tiny-Q4_0.gguf")
    with Server("serve", "some/tiny:Q4_0", *ranks, env=gguf_hub.environment) as server:
        eventually(lambda: server.health() or server.process.poll() is not None, 600)
        prompt = server.ready().client.tokenize("THE ENDING")
        _, tokens = joined([server.client.generate("THE ENDING", max_tokens=5, temperature=0, ignore_eos=True)])
    assert tokens == oracle_logprobs(oracle, prompt + tokens).argmax(1)[len(prompt) - 1 :].tolist()
