"""A file that is not what its name or its header says is refused at once, with the cause."""

import re
import struct

import gguf
import numpy as np
import pytest

from tests.support.engines import engine_for
from tests.support.gguf_files import llama_parts, random_matrix, save_llama, write_gguf
from tokenloom.errors import StartupError


def refused(model, message, **options):
    with pytest.raises(StartupError, match=re.escape(message)):
        engine_for(model, **options)


def after(mark, skipped, replacement):
    def edit(content):
        at = content.index(mark) + len(mark) + skipped
        return content[:at] + replacement + content[at + len(replacement) :]

    return edit


NORM = b"output_norm.weight"
BYTES = {
    "is empty; download it again": lambda content: b"",
    "is cut short: it ends within its header": lambda content: content[:900],
    "and its tensors need": lambda content: content[:-100],
    "is a Git LFS pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\n",
    "is a web page": lambda content: b"\n<!DOCTYPE html>",
    "is a safetensors file": lambda content: struct.pack("<Q", 9) + b'{"a": {}}',
    "is in GGML, the format before GGUF": lambda content: b"tjgg" + content[4:],
    "is not a GGUF file": lambda content: bytes(len(content)),
    "of version 1;": after(b"GGUF", 0, struct.pack("<I", 1)),
    "for big-endian machines": after(b"GGUF", 0, struct.pack(">I", 3)),
    "it claims 1099511627776 tensors": after(b"GGUF", 4, struct.pack("<Q", 1 << 40)),
    "it claims 1099511627776 items": after(b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 1 << 40)),
    "it claims over": after(b"general.architecture", 4, struct.pack("<Q", 1 << 60)),
    "has the unknown type 77": after(b"general.architecture", 0, struct.pack("<I", 77)),
    "in type 99, which the gguf package does not know": after(NORM, 12, struct.pack("<I", 99)),
    "does not make whole blocks of Q4_K": after(NORM, 12, struct.pack("<I", gguf.GGMLQuantizationType.Q4_K)),
    "does not begin where the type and shape before it say": after(NORM, 4, struct.pack("<Q", 1 << 50)),
}


@pytest.mark.parametrize("message", BYTES)
def test_a_file_that_is_cut_short_mislabelled_or_oversized_is_refused(tmp_path, message):
    file = save_llama(tmp_path / "a.gguf", "Q8_0", 32)
    file.write_bytes(BYTES[message](file.read_bytes()))
    refused(file, message)


VALUES = {
    "is an mmproj file": {"general.architecture": "clip"},
    "is a LoRA adapter in GGUF": {"general.type": "adapter", "adapter.type": "lora"},
    "is an importance matrix": {"general.type": "imatrix"},
    "has the architecture 'rwkv7', which is not served": {"general.architecture": "rwkv7"},
    "is an embedding or reranking model": {"llama.pooling_type": 1},
    "Hadamard": {"prism.hadamard.version": 1},
    "sets attn_logit_softcapping to 30.0": {"llama.attn_logit_softcapping": 30.0},
    "says that it has 4000000000 layers": {"llama.block_count": 4_000_000_000},
    "is missing; it must be a whole number from 1 up": {"llama.embedding_length": None},
    "blk.1.attn_k.weight has no place": {"llama.block_count": 1},
    "blk.0.attn_v.weight is [16, 32], not [96, 32]": {"llama.attention.head_count_kv": 4},
    "is 'new'; it must be a known way to split text": {"tokenizer.ggml.pre": "new"},
    "is 't5'; it must be llama, gpt2 or gemma4": {"tokenizer.ggml.model": "t5"},
}


@pytest.mark.parametrize("message", VALUES)
def test_metadata_that_does_not_describe_a_servable_model_is_refused(tmp_path, message):
    refused(save_llama(tmp_path / "a.gguf", "Q8_0", 32, VALUES[message]), message)


def test_missing_extra_and_integer_tensors_are_named(tmp_path):
    values, tensors = llama_parts(hidden=32)
    fewer = {name: tensor for name, tensor in tensors.items() if name != "blk.0.attn_k.weight"}
    refused(write_gguf(tmp_path / "a.gguf", values, fewer), "blk.0.attn_k.weight is missing")
    scaled = tensors | {"blk.0.attn_k.scale": np.ones(1, np.float32)}
    refused(write_gguf(tmp_path / "b.gguf", values, scaled), "blk.0.attn_k.scale has no place")
    integers = tensors | {"output.weight": random_matrix("F32", 300, 32, 0)[0].view(np.int32)}
    refused(write_gguf(tmp_path / "c.gguf", values, integers), "output.weight in I32, which is no type for weights")


def test_the_parts_of_a_split_model_must_all_be_there_under_their_names(tmp_path):
    first = save_llama(tmp_path / "a.gguf", "Q8_0", 32, split_max_tensors=12)
    second = first.with_name("a-00002-of-00002.gguf").rename(tmp_path / "b.gguf")
    refused(first, "needs the file a-00002-of-00002.gguf, which is missing")
    refused(second, "its name must end in -00002-of-00002.gguf")
    first.with_name("a-00002-of-00002.gguf").write_bytes(first.read_bytes())
    refused(first, "holds part 1 of 2 of a model, unlike what its name says")


def test_a_name_that_is_not_one_files_says_how_to_give_one(tmp_path, tiny):
    for name in ("a-BF16", "a-Q4_K_M", "b-Q4_K_M", "mmproj-F16"):
        save_llama(tmp_path / f"{name}.gguf", "Q8_0", 32)
    refused(tmp_path, f"as in {tmp_path}:Q4_K_M")
    refused(tmp_path / "c.gguf", "there is no file")
    refused(f"{tmp_path}:F16", "no GGUF models that match 'F16'; after the colon, name one of a-BF16.gguf, a-Q4")
    refused(f"{tmp_path}:Q4_K_M", "2 GGUF models that match 'Q4_K_M'; after the colon, name one of a-Q4_K_M.gguf, b-")
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    (tmp_path / "a-BF16.gguf").rename(tmp_path / "model.safetensors")
    refused(tmp_path, "is a GGUF file in spite of its name")
