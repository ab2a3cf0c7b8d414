"""The sizes that images of any shape are scaled to, under the published settings, against transformers."""

import math
import random

import pytest
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tokenloom_worker.inputs.contracts import TOKEN_LIMIT
from tokenloom_worker.inputs.families.gemma4 import Gemma4Images
from tokenloom_worker.inputs.families.qwen import QwenImages
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import describe

_random = random.Random(0)
_SIDES = [(int(5000 ** _random.random()), int(5000 ** _random.random())) for _ in range(3000)]
SIZES = [each for each in (*_SIDES, (1, 100), (100, 1), (48, 80), (1920, 1080)) if max(each) <= 100 * min(each)]


def rule_of(kind, family, settings):
    config = Config({"model_type": family})
    return kind(config, Config(settings), describe(config)[0]).rule


@pytest.mark.parametrize(("limit", "most"), [(None, 2048), (16384, 16384), (70, 70), (1, 1)])
def test_qwen_scales_as_its_processor_does_and_never_past_its_largest_tile(limit, most):
    published = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16, "merge_size": 2}
    rule = rule_of(QwenImages, "qwen3_vl", published | {TOKEN_LIMIT: limit})
    for width, height in SIZES:
        grid = rule.token_grid(width, height)
        assert rule.size_of(grid)[::-1] == smart_resize(height, width, 32, min(64, most) * 1024, most * 1024)
        assert 0 < math.prod(grid) <= rule.tile_tokens


@pytest.mark.parametrize(("limit", "budget"), [(None, 280), (100, 70), (2048, 1120)])
def test_gemma_4_scales_as_its_processor_does_and_never_past_its_largest_tile(limit, budget):
    rule = rule_of(Gemma4Images, "gemma4", {TOKEN_LIMIT: limit})
    for width, height in SIZES:
        grid = rule.token_grid(width, height)
        assert rule.size_of(grid)[::-1] == get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
        assert 0 < math.prod(grid) <= rule.tile_tokens
