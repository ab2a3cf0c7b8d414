"""Seeded combinations of features. TOKENLOOM_TEST_COMBINATIONS=200 draws more than the default run does.

Each is held to two oracles: to the bit, its requests alone and without speculation; and within rounding, one rank on
the reference ops, which scores the same tokens as a prompt.
"""

import contextlib
import os
import random
import re
from dataclasses import replace

import pytest
import torch

from tests.support.adapters import disturbed, lora, prefix_tuning, prompt_tuning, save_adapter, using
from tests.support.architectures import ARCHITECTURES
from tests.support.drafting import eager
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.seeds import seeds
from tests.support.threaded_ranks import two_ranks
from tests.support.vision import ask, image_request, picture
from tests.worker.scheduling.test_grammars import matching
from tokenloom.errors import StartupError
from tokenloom.protocol.tokens import FinishReason
from tokenloom_worker.ops.cpu.device import KERNELS_VARIABLE

pytestmark = needs_kernels

FAMILIES = ["llama", "qwen2", "gpt2", "gpt_neox", "bloom", "opt", "mistral", "gemma", "images", "images"]
ADAPTERS = {"lora": lora("all-linear"), "prefix": prefix_tuning(19), "prompt": prompt_tuning(7)}
FEW = dict.fromkeys(range(40, 43), 30.0)
BLOCKS = 14
ROUND_ACTIVATIONS = ("int8", "int4", "w8a8", "bnb-int8")  # so a last bit can tip a whole step of rounding


def draw_combination(seed):
    draw = random.Random(seed)
    family = draw.choice(FAMILIES)
    return {
        "family": family,
        "quantize": draw.choice([None, "int8", "int4", "w8a8", "fp8", "nf4", "fp4", "bnb-int8"]),
        "kv_cache_dtype": draw.choice(["auto", "int8", "fp8"]),
        "adapter": draw.choice([None, "lora", "lora"] if family == "images" else [None, *ADAPTERS]),
        "speculate": draw.choice(["off", "ngram", "ngram", "draft"]),
        "ranks": draw.choice([1, 2]),
    }


def requests_for(engine, images, adapter):
    plain = [
        request(random_tokens(41, 1), 45, seed=1, logit_bias=FEW, logprobs=0, n=2),
        request(random_tokens(18, 2), 40, seed=2, logit_bias=FEW, logprobs=0, frequency_penalty=0.05),
        matching("(ab[0-2]){14}", 3, tokens=50, logprobs=0),
    ]
    if images:
        plain.append(image_request(engine, ask(picture(13, 47)), 30, seed=4, logit_bias=FEW))
    return [using(engine, adapter and "a", each) for each in plain] + plain[1:]


def crowd(engine):
    """Leaves room for little more than the longest request."""
    pool = engine.scheduler.cache.pool
    assert [pool.take() for _ in range(pool.available - BLOCKS)]
    return eager(engine) if engine.scheduler.speculation else engine


@pytest.mark.parametrize("seed", seeds(int(os.environ.get("TOKENLOOM_TEST_COMBINATIONS", 4)), 8))
def test_a_combination_works_or_is_refused_by_name(seed, tmp_path, tiny, idefics, monkeypatch):
    print(drawn := draw_combination(seed))
    images, adapter, model = drawn["family"] == "images", drawn["adapter"], tmp_path / "model"
    options = {"quantize": drawn["quantize"], "kv_cache_dtype": drawn["kv_cache_dtype"], "threads": 1}
    options |= {"max_model_len": 16 * BLOCKS, "weight_cache": False}
    if images:
        model = idefics.folder
    else:
        ARCHITECTURES[drawn["family"]](model)
    if adapter and images:
        config, load = lora(r".*text_model.*\.[qv]_proj"), type(idefics.model).from_pretrained
        disturbed(load(model), replace(config, task_type=None)).save_pretrained(tmp_path / "a")
    elif adapter:
        save_adapter(tmp_path / "a", model, ADAPTERS[adapter])
    options["adapter"] = (f"a={tmp_path / 'a'}",) if adapter else ()
    speculate = str(tiny) if drawn["speculate"] == "draft" else drawn["speculate"]

    with contextlib.ExitStack() as stack:

        def start(**own):
            if drawn["ranks"] == 2:
                return stack.enter_context(two_ranks(model, **options | own))
            return engine_for(model, **options | own)

        try:
            engine = start(speculate=speculate, max_batch_tokens=37)
        except StartupError as error:
            refusal = str(error)
            assert re.search("--quantize|--speculate|--kv-cache-dtype|--tensor-parallel-size|adapters", refusal)
            return
        requests = requests_for(engine, images, adapter)
        answers = run(crowd(engine), *requests)
        assert engine.scheduler.totals.preemptions
        assert all(answer.finish_reason in (FinishReason.STOP, FinishReason.LENGTH) for answer in answers)
        assert engine.scheduler.totals.accepted_tokens or speculate == "off"
        if engine.card.reproducible:
            calm = start(speculate="off")
            assert answers == [answer for each in requests for answer in run(calm, each)]

    monkeypatch.setenv(KERNELS_VARIABLE, "reference")
    reference = engine_for(model, **options)
    for asked, answer in zip([each for each in requests for _ in each.choices], answers, strict=True):
        sampling = request([], 1, prompt_logprobs=0).sampling
        whole = replace(asked, prompt=[*asked.prompt, *answer.tokens], sampling=sampling, choices={0: ()}, grammar="")
        expected = [score.logprob for score in run(reference, whole)[0].prompt_logprobs[len(asked.prompt) :]]
        errors = (torch.tensor([score.logprob for score in answer.logprobs]) - torch.tensor(expected)).abs()
        assert errors.median() < (0.1 if drawn["quantize"] in ROUND_ACTIVATIONS else 0.01)
