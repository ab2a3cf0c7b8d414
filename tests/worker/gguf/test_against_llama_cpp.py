"""Token ids and perplexity beside llama.cpp's, on files that its own tools write. The first run builds it."""

import itertools
import math
import random
import re
import subprocess

import pytest

from benchmarks.engines.llama_cpp_build import LlamaCpp
from benchmarks.harness.files import CACHE, ROOT, model_folder
from tests.support.engines import engine_for, request, run
from tests.support.gguf_files import NORMAL, vocabulary, write_gguf
from tests.support.vocabularies import encode, text_of
from tokenloom.byte_alphabet import BYTE_OF
from tokenloom_router.text.model_text import ModelText
from tokenloom_worker.weights.gguf.pre_tokenizers import PRE_TOKENIZERS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PIECES = [
    *("Hello", " world", "camelCase", "HTTPServer", "it's", " WE'LL", "'ve", "Éé", "ÜberÄrger", "Привет", "naïve"),
    *(
        "e\u0301",
        "नमस्ते",
        "สวัสดี",
        "你好",
        "世界。",
        "こんにちは",
        "カタカナ",
        "한국어",
        "مرحبا",
        "🦙",
        "…",
        "“",
        "，",
        "€",
    ),
    *(
        "1",
        "42",
        "2024",
        "1234567",
        "3.14",
        "²",
        "٣٤",
        " ",
        "  ",
        "     ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        " \n ",
        "\u00a0",
    ),
    *(".", "!?", " (", ")", "$", "+=", "<b>", "|", "~", "`", "^", "//", "_", "\\", "[x]", "{", '"', "@home", "-"),
]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=12)) for seed in range(300)]
PUBLISHED = ["llama-spm", "phi-3", "baichuan", "llama-bpe", "qwen2", "qwen35", "gemma-4", "gpt-2", "gpt-neox"]
PUBLISHED += ["falcon", "starcoder", "deepseek-llm", "deepseek-coder"]
# Each with the windows that are scored.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 8,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 2,
    "ibm-granite/granite-3.1-1b-a400m-instruct": 4,
}
CORPUS, WINDOW = ROOT / "LICENSE", 256


@pytest.fixture(scope="module")
def llama_cpp():
    return LlamaCpp(ROOT, 2, CACHE)


def assert_same_ids(llama_cpp, file, texts):
    ours, theirs = text_of(file, vocab_size=1 << 20), llama_cpp.tokenize(file, texts)
    assert [text for text, ids in zip(texts, theirs, strict=True) if list(encode(ours, text)) != ids] == []


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_vocabulary_gives_llama_cpps_ids(llama_cpp, name):
    examples = (llama_cpp.source / "models/ggml-vocab-gpt-2.gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
    marked = ["a<|endoftext|> b", "<|user|>\nHi<|end|>\n", "<|im_start|> x", "<|turn>user\n\n<turn|>", "<s>a <unk> b"]
    texts = [*filter(None, examples), *marked, *TEXTS, "\n" * 70 + " " * 70]
    assert_same_ids(llama_cpp, llama_cpp.source / f"models/ggml-vocab-{name}.gguf", texts)


@pytest.mark.parametrize("name", sorted(PRE_TOKENIZERS.keys() - {"gemma4"}))
def test_each_named_split_gives_llama_cpps_ids(llama_cpp, tmp_path, name):
    """All neighbouring bytes can merge, so that a split in another place shows. Some words have no merges."""
    character = {byte: each for each, byte in BYTE_OF.items()}
    spelled = ["".join(map(character.get, text.encode())) for text in TEXTS]
    pairs = sorted({pair for text in spelled for pair in itertools.pairwise(text)})
    random.Random(0).shuffle(pairs)
    tokens = [*BYTE_OF, *map("".join, pairs), "Hello", "Ġworld"]
    others = {"pre": name, "merges": [*map(" ".join, pairs)], "bos_token_id": 0, "eos_token_id": 0}
    values = vocabulary("gpt2", tokens, [NORMAL] * len(tokens), **others)
    assert_same_ids(llama_cpp, write_gguf(tmp_path / "a.gguf", values), TEXTS)


def their_perplexity(llama_cpp, file, windows):
    command = [llama_cpp.program("llama-perplexity"), "-m", file, "-f", CORPUS, "--no-warmup", "-t", 1]
    command += ["-c", WINDOW, "-b", WINDOW, "--chunks", windows]
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", output.stdout + output.stderr)[1])


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0"])
@pytest.mark.parametrize("model", MODELS)
def test_perplexity_is_within_half_a_percent_of_llama_cpps_in_little_more_memory_than_the_file(tmp_path, model, kind):
    llama_cpp, windows = LlamaCpp(model_folder(model), 2, CACHE), MODELS[model]
    file, text = llama_cpp.weights(kind), CORPUS.read_text().removesuffix("\n")
    theirs = their_perplexity(llama_cpp, file, windows)
    engine = engine_for(file, max_model_len=2 * WINDOW, kv_cache_memory=128 << 20, weight_cache=False, threads=1)
    ids = list(encode(ModelText(engine.card), text))
    assert [ids] == llama_cpp.tokenize(file, [text])
    scores = []
    for start in range(0, windows * WINDOW, WINDOW):  # it scores the second half of each window
        [answer] = run(engine, request(ids[start : start + WINDOW], 1, prompt_logprobs=0))
        scores += [score.logprob for score in answer.prompt_logprobs[WINDOW // 2 + 1 :]]
    ours, size = math.exp(-sum(scores) / len(scores)), engine.weight_bytes[0] / file.stat().st_size
    print(f"{model} {kind}: {ours:.4f} here, {theirs:.4f} in llama.cpp; weights take {size:.3f} times the file")
    if ours < theirs * 0.995:  # it rounds activations more coarsely, but not where the same weights are in floats
        widen = [llama_cpp.program("llama-quantize"), "--allow-requantize", file, wide := tmp_path / "wide.gguf", "F16"]
        subprocess.run(widen, check=True, capture_output=True)
        theirs = their_perplexity(llama_cpp, wide, windows)
        wide.unlink()
        print(f"{theirs:.4f} in llama.cpp with the same weights in F16")
    assert ours == pytest.approx(theirs, rel=0.005)
    assert size <= 1.15
