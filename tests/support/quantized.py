"""Tiny quantized checkpoints, written by each format's own library or by a packer that shares nothing with ours."""

import json
from dataclasses import replace

import torch
import transformers

from tests.support import architectures
from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens
from tests.support.threaded_ranks import two_ranks
from tokenloom.config.engine import EngineOptions
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.loading.weights import Weights, foresee, open_checkpoint
from tokenloom_worker.ops.device import Claim
from tokenloom_worker.ops.registry import accelerator, traits_of
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.weights.dummy import DummyCheckpoint

# The second of two ranks begins its share of the MLP in the middle of a group of 64.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
PROMPTS = [random_tokens(24, 1)]
FLOATS = {"activation_rounding": "off", "dtype": "float32", "threads": 1}  # the weights alone decide the answer
# Other kinds of layers, in sizes that every format's groups divide.
_EVEN = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
_EXPERTS = _EVEN | {"head_dim": 16, "moe_intermediate_size": 192, "num_experts": 4}
_LATENTS = {"num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 64, "v_head_dim": 16, "qk_rope_head_dim": 32}
_LATENTS |= {"qk_nope_head_dim": 16, "moe_intermediate_size": 192, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_DELTA_NETS = {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
EVEN_SIZES = {
    "mixtral": architectures.GROUPED | _EVEN | {"num_local_experts": 4},
    "qwen3_moe": architectures.QWEN_EXPERTS | _EXPERTS,
    "deepseek_v3": architectures.LATENT | _EVEN | _LATENTS,
    "qwen3_next": architectures.SPARSE_DELTA_NETS | _EXPERTS | _DELTA_NETS | {"shared_expert_intermediate_size": 64},
    "granitemoehybrid": architectures.MAMBA
    | _EVEN
    | {"num_hidden_layers": 3, "num_local_experts": 4}
    | {"shared_intermediate_size": 64},
    "gpt_oss": architectures.GPT_OSS | _EVEN | {"head_dim": 16},
    "gemma4_text": architectures.GEMMA_4_EXPERTS | _EXPERTS | {"global_head_dim": 32},
}


def save_floats(folder, family="llama", **options):
    sizes = {"llama": SIZES, "gpt_neox": SIZES, "gpt2": {"n_embd": 128, "n_layer": 2}}.get(family, {})
    return save_tiny(folder, family, **sizes | options)


def layer_linears(model):
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, torch.nn.Linear) and "." in name}


def loaded_weight(engine, role="mlp_out", layer=0):
    """[outputs, inputs], as a matmul sees it."""
    weight = engine.runner.stage.decoder.layers[layer].weights.matrices[role]
    depth = int(weight.remap.order.max()) + 1 if weight.remap else weight.matrix.depth
    bias = weight.apply(torch.zeros(1, depth)).clone()
    return (weight.apply(torch.eye(depth)) - bias).T


def estimate(folder, split=None, bare=False, **options):
    split = split or Split()
    options = EngineOptions(str(folder), tensor_parallel_size=split.shards, **options)
    model, dtype = find_model(options, split), getattr(torch, options.dtype.replace("auto", "float32"))
    checkpoint = DummyCheckpoint(dtype) if bare else open_checkpoint(options, model)
    seen = foresee(options, model, checkpoint, dtype, traits_of(Claim("cpu")))
    assert bare or not checkpoint.checksums, "it has read a tensor"
    return seen


def fetch(folder, split=None, fast_roundings=(), **options):
    """One rank by itself."""
    split = split or Split()
    options = EngineOptions(str(folder), tensor_parallel_size=split.shards, weight_cache=False, **options)
    model, device = find_model(options, split), accelerator(torch.device("cpu"), torch.float32, 1)
    device = replace(device, free_memory=lambda: 1 << 30, fast_roundings=fast_roundings)
    world = World(split, print, print)
    weights = Weights(options, model, open_checkpoint(options, model), torch.float32, device, world, None, 1)
    return weights.load(lambda *_: None)


def assert_serves(folder, oracle, tolerance=1e-3, **options):
    """Alone and on two ranks, in as many bytes as were foreseen with and without the files."""
    options = FLOATS | options
    engine = engine_for(folder, **options)
    assert_matches_oracle(engine, oracle, PROMPTS, 3, tolerance)
    with two_ranks(folder, **options) as halves:
        assert_matches_oracle(halves, oracle, PROMPTS, 3, tolerance)
    splits = [Split(), Split(2, 1, 0), Split(2, 1, 1)]
    for bare in (False, True):
        foreseen = [estimate(folder, split, bare, **options).weight_bytes for split in splits]
        assert foreseen == [*engine.weight_bytes, *halves.weight_bytes]
    return engine


def repack(folder, pack, oracle=None, **config):
    """`pack` gives a weight's tensors and its values. Returns a float model of those values."""
    oracle, packed = oracle or load_oracle(folder), {}
    for name, module in layer_linears(oracle).items():
        tensors, module.weight.data = pack(module.weight.data)
        packed[name] = {f"{name}.{kind}": each.contiguous() for kind, each in tensors.items()}

    def change(tensors):
        kept = {name: each for name, each in tensors.items() if name.removesuffix(".weight") not in packed}
        return kept | {name: each for own in packed.values() for name, each in own.items()}

    edit_tensors(folder, change)
    edit_json(folder / "config.json", **config)
    return oracle


def repack_files(folder, packer_of, **config):
    """As `repack`, by the names in the file, where each expert is a module. `packer_of` gives None to keep floats."""
    packed = {}

    def restored(tensors):
        for name, weight in list(tensors.items()):
            module, _, kind = name.rpartition(".")
            if ".layers." in name and kind == "weight" and weight.ndim > 1 and "conv" not in name and packer_of(module):
                own, tensors[name] = packer_of(module)(weight)
                packed[name] = {f"{module}.{kind}": each.clone().contiguous() for kind, each in own.items()}
        return {name: each.contiguous() for name, each in tensors.items()}

    def quantized(tensors):
        return {new: each for name, old in tensors.items() for new, each in packed.get(name, {name: old}).items()}

    edit_tensors(folder, restored)
    oracle = load_oracle(folder)
    for parameter in oracle.parameters():  # they may be views of the file
        parameter.data = parameter.data.clone()
    edit_tensors(folder, quantized)
    edit_json(folder / "config.json", **config)
    return oracle


def words(rows, bits):
    """Each row as one long Python integer, the first field lowest, cut into int32."""
    count = -(-rows.shape[1] * bits // 32)
    wholes = (sum(value % 2**bits << bits * place for place, value in enumerate(row)) for row in rows.tolist())
    data = b"".join(whole.to_bytes(4 * count, "little") for whole in wholes)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), count)


def rounded_in_groups(weight, bits, groups):
    """Levels, zeros and scales, given each input's group; and the weight that they stand for."""
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([extreme(each, 1) for each in members], 1) for extreme in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(0, 2**bits - 1).long()
    zeros[0] = 0  # which the first GPTQ format stores as all ones
    levels = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return levels, zeros, scales, (levels - zeros[:, groups]) * scales[:, groups].float()


def gptq_packer(bits, group, shuffle=None, offset=1, wraps=True, spare_bias=False):
    """`shuffle` is "alike" or "apart": whether modules with one input share their order."""
    generator = torch.Generator().manual_seed(0)

    def pack(weight):
        depth = weight.shape[1]
        order = torch.randperm(depth, generator=generator.manual_seed(0) if shuffle == "alike" else generator)
        groups = (order if shuffle else torch.arange(depth)) // (depth if group == -1 else group)
        levels, zeros, scales, values = rounded_in_groups(weight, bits, groups)
        if not wraps:
            values[0] -= 2**bits * scales[0, groups].float()
        tensors = {"qweight": words(levels, bits).T, "qzeros": words(zeros.T - offset, bits), "scales": scales.T}
        bias = {"bias": torch.zeros(len(weight), dtype=torch.float16)} if spare_bias else {}
        return tensors | bias | {"g_idx": groups.int()}, values

    return pack


def awq_words(rows):
    return words(rows.unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)


def pack_awq(weight):
    levels, zeros, scales, values = rounded_in_groups(weight, 4, torch.arange(weight.shape[1]) // 64)
    return {"qweight": awq_words(levels.T), "qzeros": awq_words(zeros.T), "scales": scales.T}, values


def save_bitsandbytes(source, folder, dtype=torch.float32, **settings):
    """Returns a float model of the values that bitsandbytes restores."""
    import bitsandbytes

    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype=dtype, device_map="cpu"
    )
    model.save_pretrained(folder)
    oracle = load_oracle(source)
    for name, module in model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            state, shape = module.weight.quant_state, module.weight.quant_state.shape
            state.dtype, state.shape = torch.float32, (1, shape.numel())  # its CPU kernel errs where blocks cross rows
            values = bitsandbytes.functional.dequantize_4bit(module.weight.data, state).view(shape)
        elif isinstance(module, bitsandbytes.nn.Linear8bitLt):
            values = bitsandbytes.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        else:
            continue
        own = oracle.get_submodule(name)
        own.weight.data = values.float() if isinstance(own, torch.nn.Linear) else values.float().T
    return oracle


def save_compressed(folder, *groups, ignore=("lm_head",)):
    """Returns a float model of the values that compressed-tensors restores, and its own model."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, oracle = load_oracle(folder), load_oracle(folder)
    schemes = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    quantized = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for module in quantized.values():
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        tiles = module.weight.data.view(rows, len(module.weight) // rows, columns, -1)
        ranges = {"weight": (tiles.amin((1, 3)), tiles.amax((1, 3))), "input": torch.tensor([[-3.0], [9.0]])}
        for kind, args in {"weight": "weights", "input": "input_activations"}.items():
            if hasattr(module, f"{kind}_scale"):
                found = calculate_qparams(*ranges[kind], getattr(module.quantization_scheme, args))
                for suffix, values in zip(("scale", "zero_point"), found, strict=True):
                    if (stored := getattr(module, f"{kind}_{suffix}", None)) is not None:
                        stored.data.copy_(values.view(stored.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, module in quantized.items():
        oracle.get_submodule(name).weight.data = module.weight.data.float()
    return oracle, model


def edit_quantization(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))
