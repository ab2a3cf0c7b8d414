"""Vocabulary files in their true formats, and their way from a folder over the wire into a router."""

import base64
import functools
import io
import json
from pathlib import Path

import sentencepiece
from huggingface_hub import hf_hub_download
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tokenloom.config.engine import EngineOptions
from tokenloom.config.presets import PRESETS
from tokenloom.protocol import wire
from tokenloom.protocol.tokens import ModelCard
from tokenloom_router.text.model_text import ModelText
from tokenloom_worker.models.config import Config
from tokenloom_worker.text.files import read_text_files
from tokenloom_worker.weights.source import open_source

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CORPUS = [
    "Hello world, how are you today? The people of the world say hello, and stop at the top.",
    "def add(first, second): return first + second",
    "The user asks a question, and the assistant answers it. [INST] Human: Assistant: ### Instruction Response",
    "你好，世界。问：答：",
]


@functools.cache
def trained(user_defined=(), control=(), space=True):
    """A small SentencePiece model with Llama's settings: <unk>, <s> and </s> first, and a piece for every byte."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=420 + len(user_defined) + len(control),
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=space,
        user_defined_symbols=list(user_defined),
        control_symbols=list(control),
        minloglevel=2,
    )
    return model.getvalue()


def library(model):
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def ice_text():
    blanks = [f"<|blank_{count}|>" for count in range(2, 81)]
    return trained(("<n>", "<|tab|>", *blanks), ("<pad>", "[MASK]", "[gMASK]", "<sop>", "<eop>"))


def hub_files(model, *names):
    return {name: Path(hf_hub_download(model, name)).read_bytes() for name in names}


def gpt2_files():
    return hub_files("openai-community/gpt2", "vocab.json", "merges.txt")


@functools.cache
def gpt2_ranks(count=8000):
    """The first of GPT-2's tokens, as tiktoken has them."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocab = json.loads(gpt2_files()["vocab.json"])
    return {bytes(map(byte_of.get, token)): rank for token, rank in vocab.items() if rank < count}


def tiktoken_file(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())


def write(folder, files, **json_files):
    """A keyword names a JSON file: config={...} is config.json."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    for name, content in json_files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def card_of(folder, vocab_size=200_000, preset=None, **options):
    """As a router receives it. No weights are needed."""
    config = Config(json.loads((folder / "config.json").read_text()) if (folder / "config.json").exists() else {})
    text = read_text_files(open_source(str(folder)), config, vocab_size, EngineOptions(**options), PRESETS.get(preset))
    model = {"name": "it", "fingerprint": "", "dtype": "", "max_model_len": 99, "vocab_size": vocab_size}
    card = ModelCard(**text.as_fields(), **model, device="", kernels="", reproducible=True, max_batch_size=1)
    message = wire.encode_card(card)
    return wire.decode_card(type(message).FromString(message.SerializeToString()))


def text_of(folder, **options):
    return ModelText(card_of(folder, **options))


def encode(text, prompt, add_special_tokens=True):
    return text.encode(prompt, [], 10_000, add_special_tokens)
