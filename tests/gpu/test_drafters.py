"""MTP layers and EAGLE-3 heads on the CUDA back end, in graphs and with steps that run ahead."""

import pytest

from tests.support.architectures import FAMILIES
from tests.support.drafters import Eagle3, Mtp, assert_drafts_as, watched
from tests.support.engines import engine_for, random_tokens, request, run

SMALL = {"device": "cuda", "dtype": "float32", "max_batch_size": 3, "max_batch_tokens": 3, "max_model_len": 32}


@pytest.mark.parametrize("kind", ["EAGLE-3", pytest.param("MTP", marks=pytest.mark.slow)])
def test_a_drafter_drafts_as_its_oracle_and_changes_no_token(tmp_path, tmp_path_factory, place, unchecked, kind):
    oracle = FAMILIES["llama" if kind == "EAGLE-3" else "glm4_moe_lite"](tmp_path)
    asked = request(random_tokens(3), 6, temperature=0)
    [expected] = run(engine_for(tmp_path), asked)
    head = Mtp(oracle) if kind == "MTP" else Eagle3(oracle, [0, 1], sorted({*range(0, 300, 4), *expected.tokens}))
    head.learn([(asked.prompt, expected.tokens)])
    if kind == "MTP":
        head.save(tmp_path)
        speculate = "auto"
    else:
        speculate = str(head.save(tmp_path_factory.mktemp("head"), eagle_aux_hidden_state_layer_ids=[0, 1]))

    engine = engine_for(tmp_path, speculate=speculate, kv_cache_memory=1 << 19, **SMALL)
    seen = watched(engine, most=2)
    assert run(engine, asked) == [expected]
    assert_drafts_as(head, seen)
    assert (engine.fallbacks, engine.scheduler.totals.accepted_tokens >= 2) == ((), True)
    assert engine.scheduler.speculation.proposer._runner.stage.graphs
