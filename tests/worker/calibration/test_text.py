"""The user's file, from its bytes to windows of tokens."""

import gzip
import json

import pytest

from tests.support.calibrating import prose
from tests.support.tokenizers import BOS, byte_level
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.protocol.request import Message
from tokenloom_worker.calibration.documents import read_documents
from tokenloom_worker.calibration.options import QuantizeOptions
from tokenloom_worker.calibration.windows import draw_windows, open_encoder
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.text.files import read_text_files

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
CHAT = (Message("user", "Hi"), Message("assistant", "Yes"))


def contents(path, content, encoding=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [each.content for each in read_documents(str(path), encoding)]


@pytest.fixture
def draw(tiny, tmp_path):
    loading = EngineOptions(model=str(tiny))
    model = find_model(loading, Split())
    encoder = open_encoder("tiny", model.spec, read_text_files(model.source, model.config, 300, loading))

    def windows(records, **options):
        (path := tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
        return draw_windows(read_documents(str(path)), encoder, model.spec, QuantizeOptions(text=path.name, **options))

    return windows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_files_are_read_with_any_line_ending(tmp_path, encoding):
    assert contents(tmp_path / "a.txt", "café\r\n漢字\r".encode(encoding)) == ["café\n漢字"]
    lines = '{"text": "a\u2028b"}\r\n\r\n{"text": "é"}\r\n'
    assert contents(tmp_path / "a.jsonl", lines.encode(encoding)) == ["a\u2028b", "é"]


def test_another_encoding_must_be_named(tmp_path):
    with pytest.raises(StartupError, match="--text-encoding"):
        contents(tmp_path / "a.txt", "汉字文本".encode("gbk"))
    assert contents(tmp_path / "a.txt", "汉字文本".encode("gbk"), "gbk") == ["汉字文本"]


@pytest.mark.parametrize(
    ("record", "content"),
    [
        ({"id": 1, "text": "one"}, "one"),
        ("one", "one"),
        ({"text": "half \ud83d"}, "half ?"),
        ({"prompt": "one", "completion": " two"}, "one two"),
        ({"prompt": "one", "messages": TURNS}, CHAT),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, CHAT),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image"}]}]}, CHAT[:1]),
    ],
)
def test_records_are_read_as_lines_or_as_an_array(tmp_path, record, content):
    assert contents(tmp_path / "a.jsonl", f"{json.dumps(record)}\n" * 2) == [content] * 2
    assert contents(tmp_path / "a.json", json.dumps([record] * 2, indent=2)) == [content] * 2


def test_json_lines_are_known_without_their_suffix(tmp_path):
    assert contents(tmp_path / "stdin", '{"text": "one"}\n{"text": "two"}') == ["one", "two"]
    assert contents(tmp_path / "stdin", "[1] A footnote") == ["[1] A footnote"]


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ('{"text": "a"}\n\n{"text": "b\n', "line 3 of .* is not valid JSON"),
        ('{"text": "a"}\n{"body": "b", "id": 2}', "line 2 of .* keys are 'body, id'"),
        ('{"text": 5}', "text at line 1 of .* is '5', not a string"),
        ('{"messages": "Hi"}', "must be a list"),
        ('{"messages": [{"from": "human"}]}', "has no role"),
        ('{"messages": [{"role": "user", "value": "Hi"}]}', "has no content"),
        ('{"text": ""}\n', "holds no text"),
        (gzip.compress(b'{"text": "a"}', mtime=0), "unpack it"),
        (b"PAR1\x15\x00\x15", "is not text"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_reason(tmp_path, content, error):
    with pytest.raises(StartupError, match=error):
        contents(tmp_path / "a.jsonl", content)


def test_no_window_is_on_both_sides_though_records_repeat(draw):
    calibration, held_out = draw([prose(10, seed % 8) for seed in range(200)], calibration_tokens=4096)
    assert len(calibration) + len(held_out) == len({*calibration, *held_out}) == 8
    assert 3 <= len(held_out) <= 5


def test_a_long_text_is_sampled_all_over_in_windows_that_open_as_prompts_do(draw):
    text = " ".join(map(str, range(10000, 99999)))
    calibration, held_out = draw([text], window=32, calibration_tokens=8000, held_out_tokens=500)
    assert 500 <= sum(map(len, held_out)) < 532
    assert 8500 <= sum(map(len, calibration + held_out)) < 8532
    assert {(window[0], window.count(BOS), len(window) <= 32) for window in calibration} == {(BOS, 1, True)}
    places = [text.index(each) for each in byte_level().decode_batch(calibration) if len(each) > 20]
    assert max(places) - min(places) > len(text) / 2


def test_a_conversation_is_laid_out_as_it_would_be_served(draw):
    [first], [second] = draw([{"messages": TURNS}, {"messages": TURNS[:1]}])
    texts = sorted(byte_level().decode_batch([first, second], skip_special_tokens=False))
    assert texts == ['<s>[user] "Hi"</s>\n[assistant]', '<s>[user] "Hi"</s>\n[assistant]Yes']


def test_a_conversation_that_the_template_refuses_is_named(draw):
    with pytest.raises(StartupError, match=r"line 2 of .*no tools here"):
        draw(["one", {"messages": [{"role": "tool", "content": "5"}]}])


def test_a_text_too_short_to_divide_is_refused(draw):
    with pytest.raises(StartupError, match="too few to hold some out"):
        draw(["a few words"])
