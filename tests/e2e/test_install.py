"""Each way of installing serves, from a new environment outside the checkout. The git URL installs HEAD."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.servers import Server, run_command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)  # the wheel from the sdist
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "sdist": next(folder.glob("*.tar.gz")).as_uri()}


def install(folder, requirement, **environment):
    venv.create(folder, with_pip=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--no-cache-dir", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, requirement], check=True, env=os.environ | environment, cwd=folder)
    return [str(folder / "bin/tokenloom")]


def serve_and_ask(program, folder):
    with Server("serve", "--device=cpu", program=program, cwd=folder) as server:
        flags = ("--chat", "--temperature=0", "--address", server.ready().address)
        assert "Paris" in run_command("generate", "What is the capital of France?", *flags, program=program).stdout
        return server.client.list_models()[0].workers[0].kernels, server.log


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_package_serves_on_its_compiled_kernels(tmp_path, built, source):
    url = f"git+file://localhost{ROOT}" if source == "git" else built[source]
    kernels, _ = serve_and_ask(install(tmp_path, f"tokenloom[worker] @ {url}"), tmp_path)
    assert kernels != "reference"


def test_without_a_compiler_it_installs_serves_and_says_what_it_lacks(tmp_path, built):
    program = install(tmp_path, f"tokenloom[worker] @ {built['sdist']}", CXX=str(tmp_path / "no-compiler"))
    kernels, log = serve_and_ask(program, tmp_path)
    assert kernels == "reference"
    assert "no compiled CPU kernels" in log


def test_the_base_install_routes_without_torch(tmp_path, built, served):
    program = install(tmp_path, f"tokenloom @ {built['wheel']}")
    assert "install tokenloom with its [worker] extra" in run_command("worker", program=program).stderr
    worker = served.client.list_models()[0].workers[0].address
    with Server("router", "--worker", worker, program=program, cwd=tmp_path) as router:
        assert router.ready().client.generate("Hi", max_tokens=1).choices
