"""A damaged file is served or refused with a clear error: never a crash, a hang or a huge allocation."""

import contextlib
import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support.adapters import lora, prefix_tuning, save_adapter, using
from tests.support.architectures import FAMILIES
from tests.support.checkpoints import load_oracle, save_tiny
from tests.support.engines import engine_for, request, run
from tests.support.fuzzing import Damage, bounded, damaged, examples, odd_bytes, replaced
from tests.support.gguf_files import llama_parts, write_gguf
from tests.support.quantized import gptq_packer, pack_awq, repack, save_floats
from tests.support.vocabularies import card_of, trained, write
from tests.worker.weights.test_quantized_checkpoints import AWQ, GPTQ
from tests.worker.weights.test_static_scales import A8W8C8, paddle_scales, write_scales
from tests.worker.weights.test_weight_cache import STORED
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom.protocol.request import Message
from tokenloom_router.text.model_text import ModelText

ASK = request([5, 6, 7], 2, temperature=0, logprobs=0)
SMALL = {"max_batch_tokens": 8, "max_batch_size": 2, "kv_cache_memory": 1 << 20, "weight_cache": False, "threads": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 32}


@contextlib.contextmanager
def harmed(path, damage, refusal=StartupError):
    with replaced(path, damage.content), bounded():
        try:
            yield
        except refusal as error:
            assert 10 < len(str(error)) < 3000  # noqa: PT017


def fuzz(path, use, count, refusal=StartupError):
    use()

    @examples(count)
    @given(damaged(path))
    def attempt(damage):
        with harmed(path, damage, refusal):
            use()

    attempt()


def serve(folder, **options):
    [answer] = run(engine_for(folder, **SMALL | options), ASK)
    assert len(answer.tokens) == 2 or "not finite" in answer.error or "exceed" in answer.error


def pickled(folder):
    torch.save(load_file(save_tiny(folder, "gpt2") / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def compressed(folder):
    shutil.copytree(STORED.with_name("quantize-1") / "w4a16", folder, dirs_exist_ok=True)


CHECKPOINTS = {
    "llama": (lambda folder: save_tiny(folder, "llama", rope_parameters=YARN), "config.json"),
    **{name: (FAMILIES[name], "config.json") for name in ("falcon 40b", "mistral", "qwen")},
    "gptq": (lambda folder: repack(save_floats(folder), gptq_packer(4, 64), quantization_config=GPTQ), "config.json"),
    "awq": (lambda folder: repack(save_floats(folder), pack_awq, quantization_config=AWQ), "model.safetensors"),
    "compressed-tensors": (compressed, "config.json"),
    "header": (lambda folder: save_tiny(folder, "gpt2"), "model.safetensors"),
    "index": (lambda folder: save_tiny(folder, "llama", shard_size="200KB"), "model.safetensors.index.json"),
    "pickle": (pickled, "pytorch_model.bin"),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_damaged_checkpoint_serves_or_is_refused(tmp_path, name):
    save, file = CHECKPOINTS[name]
    save(tmp_path)
    fuzz(tmp_path / file, lambda: serve(tmp_path), 12)


def test_a_damaged_gguf_file_serves_or_is_refused(tmp_path):
    """Its bytes, and then each value of its metadata in a file that is otherwise sound."""
    (values, tensors), file = llama_parts("Q8_0", 32), tmp_path / "a.gguf"
    content, other = write_gguf(file, values, tensors).read_bytes(), tmp_path / "other.gguf"
    odd = [None, True, 0, 1, 3, 10**6, 2**32 - 1, -1.0, 0.5, 1e38, math.nan, "", "x", [0], ["x"], [0.5] * 400]

    def with_value(change):
        return Damage(change, write_gguf(other, values | dict([change]), tensors).read_bytes())

    changed = st.tuples(st.sampled_from(sorted(values)), st.sampled_from(odd)).map(with_value)

    @examples(60)
    @given(
        changed | odd_bytes(content, 700) | odd_bytes(content, content.index(b"blk.1.ffn_norm")) | odd_bytes(content)
    )
    def attempt(damage):
        with harmed(file, damage, (StartupError, InvalidArgumentError)):
            ModelText(card_of(file, 500)).encode(None, [Message(role="user", content="Hi")], 99)
        with harmed(file, damage):
            serve(file, max_model_len=16)

    attempt()


@pytest.mark.parametrize("file", ["act_scales.json", "weight_scales.json", "cachekv_scales.json"])
def test_a_damaged_scale_file_serves_or_is_refused(tmp_path, file):
    write_scales(tmp_path, paddle_scales(load_oracle(save_floats(tmp_path))))
    fuzz(tmp_path / file, lambda: serve(tmp_path, **A8W8C8), 8)


def other_vocabulary(folder, file):
    (folder / "tokenizer.json").unlink()
    if file == "tokenizer.model":
        return write(folder, {file: trained()}, added_tokens={"<extra>": 420})
    return write(folder, {"merges.txt": b"#version\nH i\n"}, vocab={"<s>": 0, "</s>": 1, "H": 2, "i": 3, "Hi": 4})


@pytest.mark.parametrize(
    ("file", "vocabulary"),
    [
        *((file, None) for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json")),
        *((file, "tokenizer.model") for file in ("tokenizer.model", "tokenizer_config.json", "added_tokens.json")),
        *((file, "vocab.json") for file in ("vocab.json", "merges.txt", "tokenizer_config.json")),
    ],
)
def test_a_damaged_tokenizer_reaches_a_router_or_is_refused(tiny, tmp_path, file, vocabulary):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write(folder, {}, generation_config={"eos_token_id": [1], "temperature": 0.5, "top_k": 5, "do_sample": True})
    if vocabulary:
        other_vocabulary(folder, vocabulary)

    def use():
        text = ModelText(card_of(folder, 500))
        text.encode("Hi", [], 99)
        text.encode(None, [Message(role="user", content="Hi")], 99)

    fuzz(folder / file, use, 40, (StartupError, InvalidArgumentError))


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize(
    "config", [lora(use_dora=True, rank_pattern={"q_proj": 4}), prefix_tuning(5)], ids=["dora", "prefix"]
)
def test_a_damaged_adapter_serves_or_fails_only_its_own_requests(tiny, tmp_path, caplog, config, file):
    save_adapter(tmp_path / "a", tiny, config)
    engine = engine_for(tiny, adapter_dir=str(tmp_path), max_model_len=64, **SMALL)
    [alone] = run(engine, ASK)

    def use():
        tuned, plain = run(engine, using(engine, "a", ASK), ASK)
        assert len(tuned.tokens) == 2 or tuned.error
        assert plain.tokens == alone.tokens

    fuzz(tmp_path / "a" / file, use, 30, InvalidArgumentError)
    assert [record.exc_text for record in caplog.records if record.exc_info] == []  # each cause was a foreseen one


def test_a_damaged_weight_cache_changes_no_answer(tmp_path):
    options = SMALL | {"weight_cache": True, "weight_cache_dir": str(tmp_path / "cache")}
    expected = run(engine_for(model := save_tiny(tmp_path / "model", "llama"), **options), ASK)
    [entry], [peak] = (list(tmp_path.glob(f"cache/*.{kind}")) for kind in ("weights", "peak"))
    in_entry = odd_bytes(entry.read_bytes()) | odd_bytes(entry.read_bytes(), 4096) | odd_bytes(entry.read_bytes(), 28)

    @examples(25)
    @given(st.tuples(st.just(entry), in_entry) | st.tuples(st.just(peak), odd_bytes(peak.read_bytes())))
    def attempt(case):
        with replaced(case[0], case[1].content), bounded():
            assert run(engine_for(model, **options), ASK) == expected

    attempt()
