"""Mixtures of experts with every feature. test_architectures.py has their plain answers, on one rank and two."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from tests.support.architectures import FAMILIES
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.quantized import loaded_weight
from tests.support.threaded_ranks import two_ranks
from tokenloom.errors import StartupError

NAMES = ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss"]
PROMPTS = [random_tokens(length, length) for length in (1, 40)]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def experts_of(oracle, layer):
    block = oracle.model.layers[layer]
    return (block.block_sparse_moe if hasattr(block, "block_sparse_moe") else block.mlp).experts


@pytest.mark.parametrize("name", NAMES)
def test_tensors_may_be_named_as_transformers_holds_them(tmp_path, name):
    oracle = FAMILIES[name](tmp_path)
    edit_tensors(tmp_path, lambda _: {key: each.clone() for key, each in oracle.state_dict().items()})
    assert_matches_oracle(engine_for(tmp_path), oracle, PROMPTS)


@pytest.mark.parametrize("mode", ["int8", "int4", "nf4"])
@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
def test_quantized_experts_answer_as_floats_of_their_values_do(tmp_path, name, mode):
    oracle = FAMILIES[name](tmp_path)
    tables = {"quantize_head": "none", "quantize_embeddings": "none"}
    options = {"quantize": mode, "activation_rounding": "off", **tables}
    engine = engine_for(tmp_path, **options)
    (tmp_path / "adapters").mkdir()
    ungated = engine_for(tmp_path, adapter_dir=str(tmp_path / "adapters"), **options)  # whose gates can be read apart
    for index, layer in enumerate(oracle.model.layers):
        attention, experts = layer.self_attn, experts_of(oracle, index)
        projections = [attention.q_proj, attention.k_proj, attention.v_proj]
        fused = loaded_weight(ungated, "qkv", index).split([each.out_features for each in projections])
        for projection, weight in zip(projections, fused, strict=True):
            projection.weight.data = weight
        attention.o_proj.weight.data = loaded_weight(ungated, "attention_out", index)
        for stack, side in ((experts.gate_up_proj, "in"), (experts.down_proj, "out")):
            rounded = torch.stack([loaded_weight(ungated, f"expert_{side}.{n}", index) for n in range(len(stack))])
            assert 0 < (rounded - stack).norm() < 0.15 * stack.norm()
            stack.data = rounded
    assert_matches_oracle(engine, oracle, PROMPTS)
    assert_matches_oracle(engine_for(tmp_path, **options), oracle, PROMPTS)  # from the weight cache


@needs_kernels
@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_an_answer_does_not_depend_on_batch_mates_chunks_or_threads(tmp_path, options):
    FAMILIES["qwen3_moe"](tmp_path)
    requests = [request(random_tokens(length, length), 6, seed=1, logprobs=2) for length in (1, 9, 70, 33)]
    alone = engine_for(tmp_path, dtype="bfloat16", threads=1, **options)
    together = engine_for(tmp_path, dtype="bfloat16", threads=2, max_batch_tokens=41, **options)
    assert run(together, *requests) == [run(alone, each)[0] for each in requests]


def test_an_expert_that_no_token_chose_is_not_read(tmp_path):
    oracle, token = FAMILIES["mixtral"](tmp_path), [7]
    chosen = set(oracle(torch.tensor([token]), output_router_logits=True).router_logits[0][0].topk(2).indices.tolist())
    idle = tuple(f"model.layers.0.block_sparse_moe.experts.{n}." for n in {0, 1, 2, 3} - chosen)
    edit_tensors(
        tmp_path, lambda old: {key: each * torch.nan if key.startswith(idle) else each for key, each in old.items()}
    )
    assert_matches_oracle(engine_for(tmp_path), oracle, [token], new_tokens=1)


def tuned(folder, **targets):
    """Saves a LoRA beside the base, and returns peft's model."""
    model = get_peft_model(load_oracle(folder), LoraConfig(r=3, lora_alpha=5, **targets))
    draws = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.randn(parameter.shape, generator=draws) * 0.1
    model.peft_config["default"].base_model_name_or_path = str(folder)
    model.save_pretrained(folder.parent / "adapter")
    return model.eval()


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": [*STACKS, "mlp.gate.weight"]}),
        ("gpt_oss", {"target_modules": ["v_proj"], "target_parameters": STACKS}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),  # peft makes these stacks of twice the rank
        ("granitemoe", {"target_modules": ["o_proj"], "target_parameters": [STACKS[1], "router.weight"]}),
    ],
)
def test_a_lora_on_experts_and_routers_answers_as_in_peft(tmp_path, name, targets):
    FAMILIES[name](base := tmp_path / "base")
    oracle, adapter = tuned(base, **targets), tmp_path / "adapter"
    assert_matches_oracle(engine_for(adapter), oracle, PROMPTS)
    assert_matches_oracle(engine_for(base, merge_adapter=str(adapter)), oracle, PROMPTS)
    with two_ranks(adapter) as halves:
        assert_matches_oracle(halves, oracle, PROMPTS)


def test_a_lora_may_name_single_experts(tmp_path):
    """As peft saved them while each expert was a module."""
    oracle = FAMILIES["mixtral"](base := tmp_path / "base")
    down, up = torch.randn(2, 96) * 0.2, torch.randn(136, 2) * 0.2
    LoraConfig(r=2, lora_alpha=4, base_model_name_or_path=str(base)).save_pretrained(tmp_path / "adapter")
    module = "base_model.model.model.layers.0.block_sparse_moe.experts.1.w3"
    save_file(
        {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, tmp_path / "adapter/adapter_model.safetensors"
    )
    experts_of(oracle, 0).gate_up_proj.data[1, 136:] += 2 * up @ down
    assert_matches_oracle(engine_for(tmp_path / "adapter"), oracle, PROMPTS)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"num_experts_per_tok": 9},
            "num_experts_per_tok in config.json is 9; it must be at most the number of experts, 5",
        ),
        ({"num_local_experts": 6}, r"layers.0.block_sparse_moe.input_linear.5.weight is missing"),
        ({"num_local_experts": 4}, r"layers.0.block_sparse_moe.input_linear.4.weight has no place"),
    ],
)
def test_a_wrong_number_of_experts_is_named(tmp_path, config, message):
    FAMILIES["granitemoe"](tmp_path)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(StartupError, match=message):
        engine_for(tmp_path)


def test_a_gpt_oss_that_the_kernels_cannot_follow_is_refused(tmp_path):
    FAMILIES["gpt_oss"](tmp_path)
    edit_json(tmp_path / "config.json", swiglu_limit=5.0)
    with pytest.raises(StartupError, match=r"swiglu_limit in config.json is 5.0; it must be 7.0"):
        engine_for(tmp_path)
