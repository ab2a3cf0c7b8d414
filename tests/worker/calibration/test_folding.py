"""Folds change the stored tensors of every kind of block, and none of its logits."""

import pytest
import torch

from tests.support.architectures import FAMILIES, prompts_for
from tests.support.checkpoints import edit_tensors
from tests.support.engines import engine_for, random_tokens, request, run
from tokenloom.config.engine import EngineOptions
from tokenloom_worker.calibration.folding import StoredLayer
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.loading.weights import open_checkpoint
from tokenloom_worker.parallel.split import Split

ALL = {"qkv", "attention_out", "mlp_in", "mlp_out"}
# The matrices whose inputs can be scaled.
BLOCKS = {
    "llama": ALL,
    "qwen2": ALL,  # biases on queries, keys and values
    "qwen3": ALL,  # normed heads
    "stablelm 2": ALL,  # parallel, with one LayerNorm
    "opt": ALL,  # ReLU
    "opt 350m": {"attention_out", "mlp_out"},  # norms after the sums
    "opt with nothing spare": {"attention_out", "mlp_out"},  # norms without weights
    "gpt_neox": ALL - {"mlp_out"},  # parallel, with two norms
    "bloom with normed residuals": {"attention_out"},
    "falcon 7b": ALL - {"mlp_out"},  # one KV head
    "falcon 40b": ALL - {"mlp_out"},  # fused by KV head
    "moss": ALL - {"mlp_out"},  # fused in quarters, with interleaved rotation
    "chatglm1": {"attention_out"},
    "chatglm2": ALL,  # gate and up in one module
    "internlm2": ALL,
    "qwen": ALL,
    "gemma2": ALL,  # gains that are stored less 1
    "mixtral": {"qkv", "attention_out", *(f"expert_{side}.{n}" for side in ("in", "out") for n in range(4))},
}


def fold_at_random(folder):
    """Rewrites the checkpoint, and returns the matrices whose inputs were scaled."""
    options, draws = EngineOptions(model=str(folder)), torch.Generator().manual_seed(0)
    model, changed, scaled = find_model(options, Split()), {}, set()
    spec, checkpoint = model.spec, open_checkpoint(options, model)
    for plan in model.layers:
        layer = StoredLayer(plan, model.build.layer, checkpoint, torch.device("cpu"))
        for fold in layer.folds():
            taken = layer.apply(fold, torch.randn(int(fold.channels.max()) + 1, generator=draws).exp())
            scaled |= {*fold.readers} if taken.std() > 0.5 else set()
        keys = torch.randn(spec.attention.kv_heads, spec.attention.head_size, generator=draws).exp()
        pairs = len(spec.rotary.frequencies) if spec.rotary else 0
        keys[:, pairs : 2 * pairs] = keys[:, :pairs]
        assert (layer.divide_keys(keys).std() > 0.3) == (model.build.layer.head_norms is None)
        changed |= layer.unquantized()
        for name, source in layer.sources.items():
            weights = layer.weights[name].split(list(source.modules.values()))
            changed |= {f"{module}.weight": each for module, each in zip(source.modules, weights, strict=True)}
    edit_tensors(
        folder,
        lambda old: {name: changed.get(name.removeprefix(model.build.prefix), old[name]).clone() for name in old},
    )
    return scaled


def scores(folder, prompt):
    engine = engine_for(folder, dtype="float32", weight_cache=False)
    [answer] = run(engine, request(prompt, 4, temperature=0, logprobs=0, prompt_logprobs=0))
    return torch.tensor([each.logprob for each in answer.prompt_logprobs[1:] + answer.logprobs])


@pytest.mark.parametrize("name", BLOCKS)
def test_folding_leaves_logits_unchanged(tmp_path, name):
    FAMILIES[name](tmp_path)
    # In 16 bits, a norm or a bias that is rounded after its fold would show.
    edit_tensors(tmp_path, lambda tensors: {key: each.bfloat16() for key, each in tensors.items()})
    [prompt] = prompts_for(name, [random_tokens(40)])
    before = scores(tmp_path, prompt)
    assert fold_at_random(tmp_path) == BLOCKS[name]
    torch.testing.assert_close(scores(tmp_path, prompt), before, rtol=0, atol=5e-4)
