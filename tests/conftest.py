import gc
import logging
import os
import shutil

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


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
