import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with a byte-level tokenizer, a chat template and a long context."""
    from tests.support.checkpoints import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"), "llama", max_position_embeddings=65536)
