import collections
import gc
import logging
import os
import shutil
import zlib

import pytest

from tokenloom.imports import heavy_imports

# Or idle threads of numpy and of torch would spin on the core of another test.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

with heavy_imports():
    import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


def pytest_configure(config):
    """A second thread gains nothing on a tiny model, so engines and servers get one unless a test asks for more."""
    if config.option.markexpr == "not slow":
        torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with heavy_imports():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `in_turns(NAME)`, of the cases that differ only in that parameter, one runs by default. The rest are slow.

    Which one follows from their name, so that each value meets a share of the other parameters.
    """
    groups = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("in_turns"):
            others = {name: value for name, value in item.callspec.params.items() if name not in marker.args}
            groups[item.function, repr(others)].append(item)
    for group in groups.values():
        del group[zlib.crc32(group[0].name.encode()) % len(group)]
        for item in group:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    """Downloads stay where they are, but no test reads or fills the user's weight cache."""
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", f"{usual}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(folder := tmp_path_factory.mktemp("cache"))
    yield
    shutil.rmtree(folder)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each engine collects garbage as it starts, which would else walk all of torch, transformers and pytest."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_log_levels():
    """A command that runs in this process sets them, and would hide a later test's lines from `caplog`."""
    yield
    for package in ("tokenloom", "tokenloom_router", "tokenloom_worker"):
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with a byte-level tokenizer, a chat template and a long context."""
    from tests.support.checkpoints import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"), "llama", max_position_embeddings=65536)


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    """The oracle of a random Idefics3, whose files are in its `folder`."""
    from tests.support.vision import save_vision

    return save_vision(tmp_path_factory.mktemp("idefics"), "idefics3")
