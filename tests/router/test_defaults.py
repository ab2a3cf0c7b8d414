import pytest

from tests.support.checkpoints import edit_json, save_tiny
from tests.support.engines import engine_for
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message, Request
from tokenloom_router.pipeline.validate import resolve_sampling
from tokenloom_router.text.model_text import ModelText


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path, "llama")


def resolve(folder, **fields):
    return resolve_sampling(Request(prompt_token_ids=[5, 6], **fields), [5, 6], engine_for(folder).card)


def test_unset_fields_take_the_models_generation_config_and_zero_is_honoured(folder):
    edit_json(folder / "generation_config.json", temperature=0.6, top_p=0.9, top_k=20)
    default, given = resolve(folder), resolve(folder, temperature=0, top_k=0, seed=0)
    assert (default.temperature, default.top_p, default.top_k, default.max_tokens) == (0.6, 0.9, 20, 510)
    assert (given.temperature, given.top_p, given.top_k, given.seed) == (0, 0.9, 0, 0)


def test_a_model_that_says_not_to_sample_is_greedy_by_default(folder):
    edit_json(folder / "generation_config.json", do_sample=False, temperature=0.6)
    assert resolve(folder).temperature == 0


def test_every_end_of_sequence_id_stops_unless_they_are_ignored(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    assert resolve(folder, stop_token_ids=[9]).stop_token_ids == {1, 7, 8, 9}
    assert resolve(folder, stop_token_ids=[9], ignore_eos=True).stop_token_ids == {9}


def test_a_template_file_wins_over_the_one_in_the_tokenizer_config(folder):
    (folder / "chat_template.jinja").write_text("{{ eos_token }}")
    assert ModelText(engine_for(folder).card).encode(None, [Message("user", "Hi")], 99) == [1]


def test_a_model_without_a_template_or_tokenizer_says_what_to_send(folder):
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    with pytest.raises(InvalidArgumentError, match=r"messages needs a chat template.*send a prompt"):
        ModelText(engine_for(folder).card).encode(None, [Message("user", "Hi")], 99)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InvalidArgumentError, match=r"prompt needs a tokenizer.*use token ids"):
        ModelText(engine_for(folder).card).encode("Hi", [], 99)
