"""Presets, built-in formats and a lone tokenizer.model, through real processes."""

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.engines import engine_for
from tests.support.servers import Server, error_line, joined, run_command
from tests.support.vocabularies import library, trained, write
from tokenloom.config.engine import EngineOptions
from tokenloom.config.presets import PRESETS, apply_preset
from tokenloom.errors import InvalidArgumentError

MODEL = trained(("[INST]",), ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"))
PIECES = library(MODEL)
HI = [{"role": "user", "content": "Hi"}]


def save_llama(folder):
    save_tiny(folder, "llama", vocab_size=448, bos_token_id=1, eos_token_id=2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return write(folder, {"tokenizer.model": MODEL})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


def test_a_preset_serves_its_checkpoint_in_its_format_on_two_ranks(tmp_path):
    save_llama(tmp_path / PRESETS["code-llama"].checkpoint)  # a folder of the hub's name stands in for the hub
    with Server("serve", "code-llama", "--tensor-parallel-size=2", "--kv-cache-memory=8MiB", cwd=tmp_path) as server:
        client = server.ready().client
        [model] = client.list_models()
        assert (model.name, model.has_tokenizer, model.has_chat_template) == ("code-llama", True, True)

        prompt, greedy = [1, *PIECES.encode("[INST] Hi [/INST]")], {"temperature": 0, "max_tokens": 6}
        words = {PIECES[word]: 100 for word in ("▁world", "▁the")}
        scored = client.generate(messages=HI, prompt_logprobs=0, **greedy).prompt_logprobs
        assert [score.token_id for score in scored] == prompt
        text, tokens = joined(client.stream(messages=HI, logit_bias=words, **greedy))
        assert tokens == joined([client.generate(prompt_token_ids=prompt, logit_bias=words, **greedy)])[1]
        assert text == " " + PIECES.decode(tokens)

        # The format's stop strings end a chat, but not a plain prompt.
        inst = {"logit_bias": {PIECES["[INST]"]: 100}, **greedy}
        assert joined([client.generate(messages=HI, **inst)]) == ("", [PIECES["[INST]"]])
        assert joined([client.generate(messages=HI, ignore_eos=True, **inst)])[0] == "[INST]" * 6
        assert joined([client.generate("Hi", **inst)])[0] == "[INST]" * 6

        filled = client.generate("def<FILL_ME>", logit_bias={PIECES["▁<EOT>"]: 100}, **greedy)
        assert (filled.usage.prompt_tokens, joined([filled])) == (
            4 + len(PIECES.encode("def")),
            ("", [PIECES["▁<EOT>"]]),
        )

        with pytest.raises(InvalidArgumentError, match="code-llama has no tool results"):
            client.generate(messages=[{"role": "tool", "content": "1"}])


def test_the_fingerprint_covers_the_chat_template_and_the_tokenizer_but_not_their_paths(base, tmp_path):
    files = write(tmp_path, {"a": b"{{ messages }}", "b": b"{{ messages }}!", "tokenizer.model": trained()})
    changes = [{}, {"tokenizer": str(files)}]
    changes += [{"chat_template": str(given)} for given in ("ziya", "yulan", files / "a", files / "b")]
    prints = [engine_for(base, **change).card.fingerprint for change in changes]
    assert len(set(prints)) == len(changes)
    assert engine_for(base, tokenizer=str(base)).card.fingerprint == prints[0]


def test_a_preset_yields_to_flags_and_to_a_folder_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = EngineOptions(model="YeungNLP/firefly-2b6", served_model_name="firefly", dtype="float32")
    assert apply_preset(EngineOptions(model="firefly")) == expected
    mine = apply_preset(EngineOptions(model="firefly", served_model_name="mine", dtype="bfloat16"))
    assert (mine.served_model_name, mine.dtype) == ("mine", "bfloat16")
    card = engine_for(save_llama(tmp_path / "firefly").name).card
    assert (card.name, card.chat_format) == ("firefly", None)


def test_the_models_command_lists_the_presets():
    rows = [line.split() for line in run_command("models", env={"COLUMNS": "40"}).stdout.splitlines()]
    assert ["chatglm3", "THUDM/chatglm3-6b", "chatglm3"] in rows
    assert len(rows) == 1 + len(PRESETS)


def test_an_unknown_format_ends_serve_with_one_line(base):
    result = run_command("serve", base, "--chat-template=lama2", "--port=0", "--http-port=0")
    assert "'lama2', which is neither a file nor one of the formats" in error_line(result)
