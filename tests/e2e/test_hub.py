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
            file = tiny / self.path.rpartition("/")[2]
            status = next((status for end, status in server.failing.items() if self.path.endswith(end)), None)
            missing = "RepoNotFound" if "/some/tiny/" not in self.path else None if file.is_file() else "EntryNotFound"
            body = b"" if status or missing else file.read_bytes()
            self.send_response(status or (404 if missing else 200))
            headers = {"X-Repo-Commit": "c" * 40, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({"X-Error-Code": missing} if missing and not status else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failing, server.asked = {}, []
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


def test_a_downloaded_model_starts_unchanged_while_the_hub_is_down(hub, served):
    for failing in ({}, {"": 503}):
        hub.failing, hub.asked = failing, []
        with Server("serve", "some/tiny", "--device=cpu", env=hub.environment) as server:
            assert server.ready().client.list_models()[0].fingerprint == served.client.list_models()[0].fingerprint
            assert server.log.count("WARNING") == len(failing)
    assert len([path for path in hub.asked if "/some/tiny/" in path]) == 1


def test_a_file_that_fails_to_download_is_not_taken_for_absent(hub):
    hub.failing = {"generation_config.json": 403}
    result = run_command("worker", "some/tiny", *ANY_PORTS, env=hub.environment)
    assert "cannot download generation_config.json of some/tiny" in error_line(result)

    hub.failing = {"": 503}
    result = run_command("worker", "some/tiny", *ANY_PORTS, env=hub.environment)
    assert "the download of some/tiny is incomplete, and the hub is out of reach" in error_line(result)
