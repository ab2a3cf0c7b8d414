"""Files of prompts, as people save them."""

import contextlib
import json

import pytest

from tokenloom.cli.prompt_file import read_prompts
from tokenloom.errors import StartupError
from tokenloom.protocol.request import Message
from tokenloom.v1.inference_pb2 import GenerateRequest


def read(path, content, encoding=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(str(path), encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_each_line_of_text_is_a_prompt_however_it_is_saved(tmp_path, encoding, end):
    entries = read(path := tmp_path / "a.txt", end.join(["café ", "", " \t", "漢\u2028字", ""]).encode(encoding))
    assert [(each.place, each.content) for each in entries] == [
        (f"line 1 of {path}", "café"),
        (f"line 4 of {path}", "漢\u2028字"),
    ]


def test_another_encoding_must_be_named(tmp_path):
    with pytest.raises(StartupError, match="--input-encoding"):
        read(tmp_path / "a.txt", "café au lait".encode("cp1252"))
    assert read(tmp_path / "a.txt", "café".encode("cp1252"), "cp1252")[0].content == "café"


def test_numbers_may_be_text_and_nan_is_an_empty_cell(tmp_path):
    [entry] = read(tmp_path / "a.jsonl", '{"prompt": "a", "max_tokens": "5", "top_p": "0.5", "seed": NaN}')
    assert entry.settings == {"max_tokens": 5, "top_p": 0.5}


def test_a_record_brings_its_settings_and_its_label_but_not_its_completion(tmp_path):
    records = [
        {"id": 7, "prompt": " Q:\n", "completion": "A", "max_tokens": 5.0, "stop": "x", "seed": None, "other": 1},
        {"messages": [{"role": "user", "content": "Hi"}], "json_schema": {"type": "null"}},
    ]
    first, second = read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    assert (first.content, first.settings, first.labels) == (" Q:\n", {"max_tokens": 5, "stop": ["x"]}, {"id": 7})
    assert (second.content, second.settings) == ((Message("user", "Hi"),), {"json_schema": '{"type": "null"}'})


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"n": 2, "min_p": 0.1, "logit_bias": {"5": -3}}, {"n": 2, "min_p": 0.1, "logit_bias": {5: -3}}),
        ({"max_new_tokens": 7, "repeat_penalty": 1.2}, {"max_tokens": 7, "repetition_penalty": 1.2}),
        ({"max_completion_tokens": 7, "do_sample": False}, {"max_tokens": 7, "temperature": 0}),
        ({"seed": -1, "n_predict": "-1"}, {"seed": None, "max_tokens": None}),
        (
            {"reasoning_effort": "none", "thinking_token_budget": "5"},
            {"reasoning_effort": "none", "reasoning_budget": 5},
        ),
        ({"chat_template_kwargs": {"thinking": False}}, {"chat_template_kwargs": '{"thinking": false}'}),
        ({"documents": [{"text": "b"}], "bad_words": "no"}, {"documents": ['{"text": "b"}'], "bad_words": ["no"]}),
        ({"skip_special_tokens": "FALSE"}, {"skip_special_tokens": False}),
        ({"seed": 1234567890123456789}, {"seed": 1234567890123456789}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": '{"type": "object"}'}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, {"json_schema": "{}"}),
        ({"response_format": {"type": "text"}, "reasoning": "A column.", "completion_tokens": 3, "num_beams": 1}, {}),
    ],
)
def test_a_setting_counts_under_any_of_its_usual_names(tmp_path, record, settings):
    assert read(tmp_path / "a.jsonl", json.dumps({"prompt": "a", **record}))[0].settings == settings


@pytest.mark.parametrize(
    "field", sorted({*GenerateRequest.DESCRIPTOR.fields_by_name} - {"prompt", "messages", "resume"})
)
def test_no_field_of_a_request_is_dropped(tmp_path, field):
    """A data set's column `resume` is more likely a person's than a stream's."""
    with contextlib.suppress(StartupError):
        assert field in read(tmp_path / "a.jsonl", json.dumps({"prompt": "a", field: [7]}))[0].settings


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_an_earlier_answer_keeps_its_reasoning(tmp_path, key):
    [entry] = read(tmp_path / "a.jsonl", json.dumps({"messages": [{"role": "assistant", "content": "4", key: "Hm."}]}))
    assert entry.content == (Message("assistant", "4", reasoning="Hm."),)


@pytest.mark.parametrize("asked", [{"prompt": "Hi"}, {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}])
def test_system_opens_a_conversation(tmp_path, asked):
    [entry] = read(tmp_path / "a.jsonl", json.dumps({"system": "Be brief.", **asked}))
    assert (entry.content, entry.settings) == ((Message("system", "Be brief."), Message("user", "Hi")), {})


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.txt", "\r\n \r\n", "holds no prompt"),
        ("a.csv", "id,prompt\n1,Hi", "a table"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', "line 2 of .* keys are 'question'"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": "many"}', "max_tokens at line 1 of .* wrong type"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "tools or images"),
        ("a.jsonl", '{"prompt": "a", "tools": [{}]}', "tools or images"),
        ("a.jsonl", '{"prompt": "a", "logprobs": true}', "line 1 of .*, logprobs is set"),
        ("a.jsonl", '{"prompt": "a", "maxTokens": 5}', "did you mean max_tokens"),
        ("a.jsonl", '{"prompt": "a", "seed": 1.2345678901234568e18}', "seed at line 1"),
        ("a.jsonl", '{"prompt": "a", "text": "b"}', "both text and prompt"),
        ("a.jsonl", '{"prompt": "a", "response_format": "json"}', "response_format at line 1"),
        ("a.jsonl", '{"system": "a", "messages": [{"role": "system", "content": "b"}]}', "another system message"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_would_be_misread_is_refused_with_its_line(tmp_path, name, content, error):
    with pytest.raises(StartupError, match=error):
        read(tmp_path / name, content)
