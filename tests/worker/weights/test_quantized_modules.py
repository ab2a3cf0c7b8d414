"""`--quantize` on architectures that run as their transformers modules."""

import pytest
import torch

from tests.support.architectures import GROUPED, MODULES, native
from tests.support.checkpoints import load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, request, run
from tests.support.quantized import FLOATS, PROMPTS, estimate
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import StartupError
from tokenloom_worker.parallel.split import Split


def prompt_scores(engine):
    [answer] = run(engine, request(PROMPTS[0], 1, prompt_logprobs=0))
    return torch.tensor([score.logprob for score in answer.prompt_logprobs[1:]])


SAVERS = MODULES | {"aria_text": native("aria_text", **GROUPED, head_dim=16, moe_num_experts=4)}


# A tied and scaled embedding, biases, experts, and experts that are kept transposed.
@pytest.mark.parametrize("name", ["gemma", "phi", "phimoe", "aria_text"])
def test_a_module_in_int8_answers_as_transformers_with_every_matrix_rounded_but_the_routers(tmp_path, name):
    oracle = SAVERS[name](tmp_path)
    for path, weight in oracle.named_parameters():
        if weight.ndim > 1 and "router" not in path:
            inputs = 1 if name == "aria_text" else -1
            factor = 127 / weight.data.float().abs().amax(inputs, keepdim=True)
            weight.data = ((weight.data.float() * factor).round() / factor).to(weight.dtype)
    engine = engine_for(tmp_path, quantize="int8", **FLOATS)
    assert_matches_oracle(engine, oracle, PROMPTS)
    assert engine.card.quantization == "int8"
    assert engine.weight_bytes == [estimate(tmp_path, Split(), quantize="int8", **FLOATS).weight_bytes]
    assert engine.weight_bytes[0] < 0.4 * 4 * oracle.num_parameters()


def test_a_module_in_int4_is_alike_on_one_rank_and_two_and_has_a_fingerprint_of_its_own(tmp_path):
    shape = GROUPED | {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    oracle = load_oracle(save_tiny(tmp_path, "phimoe", **shape, num_local_experts=4))
    coarse, fine = (engine_for(tmp_path, quantize=mode, **FLOATS) for mode in ("int4", "int8"))
    with two_ranks(tmp_path, quantize="int4", **FLOATS) as halves:
        torch.testing.assert_close(prompt_scores(halves), prompt_scores(coarse), rtol=0, atol=2e-3)
    assert halves.weight_bytes[0] < coarse.weight_bytes[0] < 0.75 * oracle.num_parameters()
    assert coarse.card.fingerprint != fine.card.fingerprint


def test_a_module_that_computes_with_a_weight_itself_is_refused_and_not_served_wrongly(tmp_path, monkeypatch):
    MODULES["phi"](tmp_path)
    forward = "transformers.models.phi.modeling_phi.PhiMLP.forward"
    monkeypatch.setattr(forward, lambda mlp, x: torch.matmul(mlp.fc1(x), mlp.fc1.weight))
    with pytest.raises(StartupError, match="it uses matmul on a weight, which cannot then be quantized"):
        engine_for(tmp_path, quantize="int8")
