"""Sampling parameters, as Triton's clients spell them."""

import json
import re

import pytest

from tokenloom.errors import InvalidArgumentError
from tokenloom_router.frontends.kserve.parameters import read_parameters

SCHEMA = {"type": "integer"}


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        (
            {"ignore_eos": "false", "top_p": "0.5", "min_tokens": "3"},
            {"ignore_eos": False, "top_p": 0.5, "min_tokens": 3},
        ),
        ({"ignore_eos": "True", "n": 2.0}, {"ignore_eos": True, "n": 2}),
        ({"top_k": -1, "seed": -1, "stop": None, "best_of": 1, "detokenize": "true"}, {"top_k": 0}),
        ({"bad_words": '["a"]', "skip_special_tokens": "false"}, {"bad_words": ["a"], "skip_special_tokens": False}),
        ({"repeat_penalty": "1.5", "stop_sequences": ["a"]}, {"repetition_penalty": 1.5, "stop": ["a"]}),
        ({"stop": "12"}, {"stop": ["12"]}),
        ({"stop": '["a", "b"]', "stop_token_ids": ["4"]}, {"stop": ["a", "b"], "stop_token_ids": [4]}),
        ({"logit_bias": {"5": -100}, "lora_name": "poet"}, {"logit_bias": {5: -100.0}, "adapter": "poet"}),
        ({"json_schema": SCHEMA}, {"json_schema": json.dumps(SCHEMA)}),
        ({"guided_decoding": json.dumps({"json": SCHEMA, "regex": None})}, {"json_schema": json.dumps(SCHEMA)}),
        ({"structured_outputs": {"choice": ["a.b", "c d"], "json_object": False}}, {"regex": r"a\.b|c d"}),
        ({"guided_grammar": 'start: "a"'}, {"grammar": 'start: "a"'}),
    ],
)
def test_each_spelling_gives_its_fields(given, fields):
    default = {} if "max_tokens" in given else {"default_max_tokens": 16}  # which the context may lower
    assert read_parameters(given) == read_parameters(json.dumps(given)) == default | fields


def test_the_map_of_parameters_counts_beside_sampling_parameters():
    beside = {"temperature": 0.5, "max_tokens": 9, "trace": "a"}
    assert read_parameters('{"max_tokens": 3}', beside) == {"temperature": 0.5, "max_tokens": 3}


def test_a_max_tokens_of_null_lifts_the_default():
    assert read_parameters({"max_tokens": None}) == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{'n': 1}", "it must be a JSON object"),
        ("[" * 100_000, "it must be a JSON object"),
        (" " * 1_048_577, "at most 1048576 characters"),
        ({"stop_token_ids": [5] * 1025}, "a list of up to 1024 items"),
        ({"temprature": 0}, "'temprature' is not supported"),
        ({"max_tokens": "many"}, "max_tokens is 'many'; it must be a whole number"),
        ({"max_tokens": True}, "it must be a whole number"),
        ({"seed": 2**63}, "of 64 bits"),
        ({"temperature": "NaN"}, "a finite number"),
        ({"ignore_eos": "maybe"}, "true or false"),
        ({"stop": ["\ud83d"]}, "each item is a string of Unicode"),
        ({"logit_bias": {"word": 1}}, "from token ids to numbers"),
        ({"use_beam_search": True}, "only false is supported"),
        ({"regex": "a", "guided_json": SCHEMA}, "regex and guided_json are both set"),
        ({"structured_outputs": {"structural_tag": "x"}}, "'structured_outputs.structural_tag' is not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_parameter_is_named(given, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        read_parameters(given)
