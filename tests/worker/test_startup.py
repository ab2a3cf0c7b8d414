"""What cannot work says so at start-up, by name and with the numbers."""

import codecs

import pytest
import torch

from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.engines import engine_for
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.ops.cpu import device, limits
from tokenloom_worker.startup.engine import start_engine

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # keys and values, layers, KV heads, head size, tokens, float32


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path, "llama")


def test_every_missing_or_misshapen_tensor_is_named_at_once(folder):
    def damage(tensors):
        del tensors["model.layers.1.mlp.up_proj.weight"], tensors["lm_head.weight"]
        return tensors | {"model.norm.weight": torch.ones(7)}

    edit_tensors(folder, damage)
    with pytest.raises(StartupError) as caught:
        engine_for(folder)
    for problem in (
        "layers.1.mlp.up_proj.weight is missing",
        "lm_head.weight is missing",
        "norm.weight is [7], not [96]",
    ):
        assert problem in str(caught.value)


def test_a_weight_that_the_config_leaves_no_place_for_is_refused(folder):
    edit_tensors(folder, lambda tensors: tensors | {"model.layers.0.self_attn.q_proj.bias": torch.ones(96)})
    with pytest.raises(StartupError, match=r"q_proj\.bias has no place"):
        engine_for(folder)


def test_a_missing_or_truncated_shard_is_named(tmp_path):
    shard = sorted(save_tiny(tmp_path, "llama", shard_size="100KB").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(StartupError, match=f"{shard.name} is not a whole safetensors file"):
        engine_for(tmp_path)
    shard.unlink()
    with pytest.raises(StartupError, match=f"lacks shards that its index names: {shard.name}"):
        engine_for(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": None}, "model_type in config.json is missing"),
        ({"rope_scaling": {"type": "longrope"}}, "short_factor in config.json is missing; it must be a list of 8"),
        ({"rope_parameters": {"rope_type": "novel"}}, "rope_type in config.json is 'novel'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rotary settings for each of full_attention"),
        ({"is_causal": False}, "is_causal in config.json is False; it must be true"),
        ({"hidden_size": "96"}, "hidden_size in config.json is '96'; it must be a positive whole number"),
        (
            {"max_position_embeddings": 2**31},
            "max_position_embeddings in config.json is 2147483648; it must be at most",
        ),
        ({"num_hidden_layers": 10**6}, "makes for 1000000 layers"),
        ({"head_dim": 10**6}, "makes for 1000000 channels a head"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta 0 and the scaling .* give no rotation"),
        ({"vocab_size": None}, "vocab_size in config.json is missing"),
        ({"hidden_act": "mish"}, "hidden_act in config.json is 'mish'"),
        ({"num_key_value_heads": 4}, "6 attention heads, which its 4 KV heads do not divide"),
        ({"model_type": "codegen", "n_embd": 1024, "n_head": 8, "n_layer": 1}, "marks CodeGen2's"),
        ({"wbits": 5}, "wbits in config.json is 5; it must be 2 or 3 or 4 or 8"),
        (
            {"quantization_config": {"quant_method": "hqq"}},
            "quant_method in quantization_config of config.json is 'hqq'",
        ),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
def test_a_config_that_cannot_be_followed_is_refused_by_key(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(StartupError, match=message):
        engine_for(folder)


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_files_saved_on_windows_give_the_same_model(folder, mark, encoding):
    before = engine_for(folder).card
    for path in folder.glob("*.json"):
        path.write_bytes(mark + path.read_text().replace("\n", "\r\n").encode(encoding))
    assert engine_for(folder).card == before


def test_the_fingerprint_follows_weights_and_dtype_but_not_path_sharding_or_limits(tmp_path):
    def fingerprint(name, dtype="auto", max_model_len=None, **options):
        return engine_for(
            save_tiny(tmp_path / name, "llama", **options), dtype=dtype, max_model_len=max_model_len
        ).card.fingerprint

    base = fingerprint("a")
    assert fingerprint("b", shard_size="100KB", max_model_len=64) == base
    assert len({base, fingerprint("c", seed=1), fingerprint("d", dtype="bfloat16")}) == 3


def test_a_context_that_the_cache_cannot_hold_is_lowered_unless_it_was_asked_for(folder, caplog):
    assert engine_for(folder, kv_cache_memory=8 * BLOCK_BYTES).card.max_model_len == 128
    assert "holds only 128 tokens, so that is the limit" in caplog.text
    with pytest.raises(StartupError, match=r"200 tokens needs 104 KiB of KV cache, but 64 KiB holds only 128"):
        engine_for(folder, kv_cache_memory=8 * BLOCK_BYTES, max_model_len=200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "--max-model-len is 513, but the model has only 512 positions"),
        ({"kv_cache_memory": 1 << 50}, "--kv-cache-memory is 1024 TiB, but only"),
        ({"kv_cache_memory": 100}, "cannot hold one block of 8 KiB"),
        ({"device": "cuda:99"}, "--device cuda:99 cannot be used"),
        ({"device": "abacus"}, "--device abacus cannot be used"),
    ],
)
def test_impossible_options_are_refused(folder, options, message):
    with pytest.raises(StartupError, match=message):
        engine_for(folder, **options)


def test_an_instruction_set_that_is_not_there_is_refused(folder, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "sse9")
    with pytest.raises(StartupError, match=r"TOKENLOOM_CPU_KERNELS is 'sse9', but .* offer .*reference"):
        engine_for(folder)


def test_weights_are_held_to_the_free_memory(folder, monkeypatch):
    monkeypatch.setattr(device, "free_memory", lambda *_, **__: 1024)
    with pytest.raises(StartupError, match=r"the weights need [\d.]+ KiB, but cpu has 1 KiB free"):
        engine_for(folder)


def test_a_rotary_table_is_held_to_the_free_memory(folder, monkeypatch):
    edit_json(folder / "config.json", max_position_embeddings=1 << 17)
    monkeypatch.setattr(device, "free_memory", lambda *_, **__: 4 << 20)
    with pytest.raises(StartupError, match="a context of 131072 needs 8 MiB for its rotary table"):
        engine_for(folder)


def test_workers_that_share_cached_weights_are_each_charged_their_part(folder, monkeypatch):
    monkeypatch.setattr(device, "free_memory", lambda *_, **__: 400 << 10)  # the weights take 723 KiB
    with pytest.raises(StartupError, match="no room for a KV cache"):
        start_engine(EngineOptions(str(folder), device="cpu"), colocated=4)
    with pytest.raises(StartupError, match="the weights need"):
        start_engine(EngineOptions(str(folder), device="cpu", weight_cache=False), colocated=4)


@pytest.mark.parametrize(("more", "context"), [({}, 2048), ({"max_sequence_length": 1500}, 1500)])
def test_linear_scaling_extends_the_context(folder, more, context):
    edit_json(folder / "config.json", rope_scaling={"type": "linear", "factor": 4.0}, **more)
    assert engine_for(folder).card.max_model_len == context


def test_progress_rises_to_the_whole(folder):
    seen = []
    start_engine(EngineOptions(str(folder), device="cpu"), progress=lambda done, total: seen.append(done / total))
    assert (seen, seen[-1], len(seen)) == (sorted(seen), 1, 10)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/memory.max": "4000",
            "sys/fs/cgroup/pod/memory.current": "1500",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\ninactive_file 300\nactive_file 200",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "1500",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_small_container_on_a_large_host_gets_its_own_limits(tmp_path, monkeypatch, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert limits.usable_threads(tmp_path) == 64
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    (tmp_path / "proc/meminfo").write_text("MemTotal:  9000 kB\nMemAvailable:  8000 kB\n")
    (tmp_path / "proc/self/status").write_text("Name:\tpython\nVmRSS:\t       1 kB\nRssFile:\t1 kB\n")
    assert limits.usable_threads(tmp_path) == 2
    assert limits.total_memory(tmp_path) == 4000
    # Others hold 1,000 bytes, and the files that it has mapped are not its to take again.
    assert limits.free_memory(1, 1.0, tmp_path) == int((3000 - 1024) * 0.95)
    assert limits.free_memory(2, 1.0, tmp_path) == limits.free_memory(1, 0.5, tmp_path) == 2000 - 1024
    assert limits.free_memory(2, 1.0, tmp_path, sharers=2) == 2000 - 512
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {5})
    assert limits.usable_threads(tmp_path) == 1
