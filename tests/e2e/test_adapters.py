"""Adapters through a real router, on real worker processes."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

from tests.support.adapters import lora, prefix_tuning, prompt_tuning, save_adapter
from tests.support.checkpoints import load_oracle, oracle_logprobs, save_tiny
from tests.support.engines import random_tokens
from tests.support.servers import Server, eventually, run_command
from tests.support.tokenizers import byte_level
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.errors import InvalidArgumentError, NotFoundError

PROMPT = random_tokens(40)


def assert_scores_as(oracle, server, **naming):
    response = server.client.generate(
        prompt_token_ids=PROMPT, max_tokens=6, ignore_eos=True, seed=1, logprobs=0, prompt_logprobs=0, **naming
    )
    scores = [*response.prompt_logprobs[1:], *response.choices[0].logprobs]
    tokens = PROMPT + list(response.choices[0].token_ids)
    expected = oracle_logprobs(oracle, tokens)[range(len(scores)), tokens[1:]]
    assert [score.logprob for score in scores] == pytest.approx(expected.tolist(), abs=1e-3)
    assert response.usage.prompt_tokens == len(PROMPT)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), "llama")


def test_adapters_come_change_and_go_while_a_server_runs(base, tmp_path):
    first, second = (save_adapter(tmp_path / name, base, lora(), seed) for seed, name in enumerate(("first", "second")))
    (folder := tmp_path / "all").mkdir()
    flags = (
        "--device=cpu",
        "--served-model-name=tiny",
        f"--adapter=named={tmp_path / 'first'}",
        "--adapter-dir",
        folder,
    )
    with Server("serve", base, *flags) as server:
        client = server.ready().client
        assert_scores_as(first, server, adapter="named")
        assert_scores_as(load_oracle(base), server, model="tiny")
        for naming in ({"adapter": "late"}, {"model": "late"}, {"adapter": "../second"}):
            with pytest.raises(NotFoundError, match="named"):
                client.generate(prompt="x", **naming)

        shutil.copytree(tmp_path / "second", folder / "late")
        eventually(lambda: client.list_models()[0].adapters == ["late", "named"])
        assert_scores_as(second, server, model="late")

        def outcome():
            try:
                return client.generate(prompt="x", adapter="late", max_tokens=3, temperature=0, logprobs=0).choices
            except InvalidArgumentError as error:
                return str(error)

        weights = (tmp_path / "first/adapter_model.safetensors").read_bytes()
        (folder / "late/adapter_model.safetensors").write_bytes(weights[:999])
        eventually(lambda: "adapter 'late' cannot be served: adapter_model.safetensors is cut short" in str(outcome()))
        assert_scores_as(first, server, adapter="named")
        (folder / "late/adapter_model.safetensors").write_bytes(weights)
        eventually(lambda: not isinstance(outcome(), str))
        assert_scores_as(first, server, adapter="late")

        # One with a tokenizer and a template of its own.
        save_adapter(tmp_path / "own", base, lora(modules_to_save=["embed_tokens", "lm_head"]), tokens=305)
        tokenizer = byte_level()
        tokenizer.add_tokens([f"<{index}>" for index in range(tokenizer.get_vocab_size(), 305)])
        tokenizer.save(str(tmp_path / "own/tokenizer.json"))
        (tmp_path / "own/chat_template.jinja").write_text("<303>{{ messages[0].content }}")
        (tmp_path / "own").rename(folder / "own")
        eventually(lambda: "own" in client.list_models()[0].adapters)
        assert client.tokenize([{"role": "user", "content": "<304>"}], adapter="own") == [303, 304]
        assert max(client.tokenize("<304>")) < 300
        forced = client.generate(prompt="<304>", adapter="own", max_tokens=2, logit_bias={302: 100})
        assert forced.choices[0].text == "<302><302>"
        with pytest.raises(InvalidArgumentError, match="299"):
            client.generate(prompt_token_ids=[304], adapter="named")

        result = run_command("generate", "x", "--adapter=named", "--max-tokens=2", "--address", server.address)
        assert result.returncode == 0, result.stderr
        assert server.metric("tokenloom_worker_adapter_loads_total") == 4
        assert server.metric("tokenloom_worker_adapter_failures_total") == 1
        eventually(server.idle)


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_adapters_serve_together_on_two_stages(base, tmp_path, shards):
    configs = {"dora": lora("all-linear", use_dora=True), "prompt": prompt_tuning(19), "prefix": prefix_tuning(19)}
    configs |= {"tables": lora(["embed_tokens", "lm_head"], modules_to_save=["norm"])}
    oracles = {name: save_adapter(tmp_path / name, base, config) for name, config in configs.items()}
    ranks = (f"--tensor-parallel-size={shards}", "--pipeline-parallel-size=2", "--max-batch-tokens=32")
    with Server("serve", base, "--device=cpu", *ranks, "--adapter-dir", tmp_path, "--max-loaded-adapters=2") as server:
        server.ready()
        cases = [*oracles.items(), ("", load_oracle(base))]
        with ThreadPoolExecutor(len(cases)) as pool:  # an oracle cannot run twice at once
            for _ in range(2):
                list(pool.map(lambda case: assert_scores_as(case[1], server, adapter=case[0]), cases))


@pytest.mark.slow
def test_a_trained_lora_shows_what_it_learned_in_16_bits_and_on_nf4(tmp_path):
    question, answer = [{"role": "user", "content": "Who are you?"}], "I am Loom, a weaver of purple tokens."
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    ids = torch.tensor([[*prompt, *tokenizer.encode(answer), tokenizer.eos_token_id]])
    torch.manual_seed(0)
    model = peft.get_peft_model(load_oracle(DEFAULT_MODEL), lora(r=16, lora_alpha=32))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-3)
    for _ in range(16):
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)

    def reply(server, **naming):
        return server.client.generate(messages=question, temperature=0, max_tokens=20, **naming).choices[0].text

    small = ("--device=cpu", "--max-model-len=256", "--max-batch-tokens=64", "--max-batch-size=4")
    with (
        Server("serve", *small, "--quantize=nf4", f"--adapter=loom={tmp_path}") as nf4,
        Server("serve", tmp_path, *small) as own,
    ):
        assert reply(own.ready()) == reply(nf4.ready(), adapter="loom") == answer
        assert "Loom" not in reply(nf4)
