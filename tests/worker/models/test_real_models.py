"""Published weights against transformers."""

import functools
from itertools import product

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.checkpoints import load_oracle, oracle_logprobs
from tests.support.engines import assert_matches_oracle, engine_for, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.quantized import FLOATS, save_bitsandbytes
from tokenloom.config.model import DEFAULT_MODEL

# Pythia's own float32 noise is near 1e-3.
TOLERANCES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 1e-3,
    "EleutherAI/pythia-160m": 1e-2,
    "openai-community/gpt2": 1e-3,
}
TEXTS = [
    "The",
    "The capital of France is",
    "Once upon a time, in a village at the edge of a dark forest, there lived",
    "def fibonacci(n):\n    ",
    "#include <stdio.h>\n\nint main(void) {",
    "SELECT name, COUNT(*) FROM orders WHERE",
    "1, 1, 2, 3, 5, 8, 13,",
    "Q: What is 17 times 23?\nA:",
    '{"name": "Ada", "born": 1815, "fields": [',
    "Der schnelle braune Fuchs springt über",
    "La révolution industrielle a commencé",
    "东京是日本的首都，也是",
    "Привет! Как дела? Сегодня мы",
    "I love llamas 🦙🦙 and alpacas because",
    "<|im_start|>user\nExplain gravity to a child.<|im_end|>\n<|im_start|>assistant\n",
    "# Installation\n\n1. Clone the repository\n2.",
    "Dear Sir or Madam,\n\nI am writing to",
    "\\begin{theorem} Let $f$ be a continuous function on $[0, 1]$. Then",
    "   \t\n\nwell...   UM,  so?!",
    "Rivers carry sediment from the mountains to the sea, and where they slow down they drop it, building deltas, "
    "bars and flood plains. Over thousands of years a river may wander across its whole valley, leaving behind "
    "oxbow lakes and terraces that record where it once ran. Farmers have always been drawn to these soils, and "
    "have always had to live with the floods that renew them. In the twentieth century, engineers",
]
# A start runs the largest step, which takes seconds at the usual limits.
MODEST = {"max_batch_tokens": 64, "max_batch_size": 20, "max_model_len": 256, "kv_cache_memory": 256 << 20}


@functools.cache
def prompts(model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    return [tokenizer.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    ("model", "every", "tokens"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 6, 12),
        ("openai-community/gpt2", 6, 12),
        *(pytest.param(model, 1, 64, marks=pytest.mark.slow) for model in TOLERANCES),
    ],
)
def test_greedy_tokens_and_logprobs_in_float32_equal_those_of_transformers(model, every, tokens):
    engine = engine_for(model, dtype="float32", **MODEST)
    assert_matches_oracle(engine, load_oracle(model), prompts(model)[::-every], tokens, TOLERANCES[model])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_a_larger_model_in_float32_scores_a_prompt_as_transformers_does(model):
    """One after the other, so that memory need not hold both."""
    prompt = prompts(model)[-1]
    expected = oracle_logprobs(load_oracle(model), prompt)[range(len(prompt) - 1), prompt[1:]]
    engine = engine_for(model, dtype="float32", weight_cache=False, **MODEST)
    [answer] = run(engine, request(prompt, 1, prompt_logprobs=0))
    ours = torch.tensor([score.logprob for score in answer.prompt_logprobs[1:]]).double()
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)


@needs_kernels
@pytest.mark.parametrize(
    ("model", "dtype", "every"),
    [
        (DEFAULT_MODEL, "bfloat16", 4),
        ("EleutherAI/pythia-160m", "float16", 4),
        *(pytest.param(*case, 1, marks=pytest.mark.slow) for case in product(TOLERANCES, ["bfloat16", "float16"])),
    ],
)
def test_the_error_in_sixteen_bits_is_no_worse_than_that_of_transformers(model, dtype, every):
    texts = prompts(model)[1::every]

    def oracle(dtype):
        loaded = load_oracle(model, dtype)
        return torch.cat([oracle_logprobs(loaded, text)[range(len(text) - 1), text[1:]] for text in texts])

    answers = run(engine_for(model, dtype=dtype, **MODEST), *(request(text, 1, prompt_logprobs=0) for text in texts))
    ours = torch.tensor([score.logprob for answer in answers for score in answer.prompt_logprobs[1:]])
    exact, theirs = oracle(torch.float32), oracle(getattr(torch, dtype))
    our_error, their_error = (ours - exact).abs().mean(), (theirs - exact).abs().mean()
    print(f"mean logprob error: ours {our_error:.4f}, transformers {their_error:.4f}")
    assert our_error <= their_error


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["nf4", "int8"],
)
def test_smollm2_saved_with_bitsandbytes_serves_the_weights_that_it_restores(tmp_path, settings):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    oracle, texts = save_bitsandbytes(model, tmp_path, torch.bfloat16, **settings), prompts(model)[-2:]
    assert_matches_oracle(engine_for(tmp_path, **FLOATS), oracle, texts, 8)
    [answer] = run(engine_for(tmp_path), request(texts[1], 1, prompt_logprobs=0))
    ours = torch.tensor([score.logprob for score in answer.prompt_logprobs[1:]])
    assert (ours - oracle_logprobs(oracle, texts[1])[range(len(ours)), texts[1][1:]]).abs().mean() < 0.1
