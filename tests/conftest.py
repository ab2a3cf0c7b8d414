import pytest
from hypothesis import settings

from tests.support.checkpoints import save_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with a byte-level tokenizer, a chat template and a long context."""
    return save_tiny(tmp_path_factory.mktemp("tiny"), "llama", max_position_embeddings=65536)
