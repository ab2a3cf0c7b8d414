"""The vocabulary, chat template, stop tokens and sampling defaults of a GGUF file, as a router gets them."""

import json

import pytest
import tokenizers

from tests.support.gguf_files import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED, vocabulary, write_gguf
from tests.support.gguf_files import tiny_vocabulary as tiny_values
from tests.support.vocabularies import CORPUS, card_of, encode, hub_files, library, text_of, trained
from tokenloom.protocol.request import Message

TEXTS = [*CORPUS, "  two  spaces\n\n\ttab 12345 it's", "🦙 é\u0301"]


def sentencepiece_file(path, extra=(), values=None, **others):
    model = library(trained())
    ids = range(model.vocab_size())
    tokens, scores = [*map(model.id_to_piece, ids), *dict(extra)], [*map(model.get_score, ids), *[-1e3] * len(extra)]
    types = [UNKNOWN, CONTROL, CONTROL, *(BYTE if model.is_byte(token) else NORMAL for token in ids[3:])]
    own = vocabulary("llama", tokens, [*types, *dict(extra).values()], scores=scores, **others)
    return write_gguf(path / "a.gguf", own | (values or {}))


@pytest.mark.parametrize("space", [True, False])
def test_pieces_and_scores_give_sentencepieces_ids(tmp_path, space):
    text, model = text_of(sentencepiece_file(tmp_path, add_space_prefix=space)), library(trained())
    if not space:
        model = library(trained() + b"\x1a\x02\x18\x00")  # add_dummy_prefix: false
    assert [list(encode(text, each)) for each in TEXTS] == [[1, *model.encode(each)] for each in TEXTS]


def test_added_tokens_are_cut_out_and_phi_3s_take_the_white_space_after_them(tmp_path):
    extra, words = [("<|user|>", CONTROL), ("  ", USER_DEFINED)], library(trained()).encode
    plain = text_of(sentencepiece_file(tmp_path, extra))
    assert list(encode(plain, "<|user|>\nHi  you", False)) == [420, *words("\nHi"), 421, *words("you")]
    phi = text_of(sentencepiece_file(tmp_path, extra, {"general.name": "Phi-3 Mini"}))
    assert list(encode(phi, "<|user|>\nHi", False)) == [420, *words("Hi")]


def test_merges_and_a_named_split_give_the_original_tokenizers_ids(tmp_path):
    original = hub_files("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")["tokenizer.json"].decode()
    model, oracle = json.loads(original)["model"], tokenizers.Tokenizer.from_str(original)
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [CONTROL] * 17 + [NORMAL] * (len(tokens) - 17)
    values = vocabulary("gpt2", tokens, types, pre="smollm", merges=model["merges"])
    text, texts = text_of(write_gguf(tmp_path / "a.gguf", values)), [*TEXTS, "<|im_start|>user\n 42<|im_end|>"]
    assert [list(encode(text, each)) for each in texts] == [oracle.encode(each).ids for each in texts]


@pytest.mark.parametrize(
    ("extra", "named", "stops"),
    [
        ({"<|im_end|>": USER_DEFINED, "<|im_start|>": CONTROL}, {}, [2, 420]),
        ({"<|user|>": CONTROL, "<eos>": NORMAL}, {"eot_token_id": 420}, [2, 420]),
        ({"<|end|>": CONTROL}, {}, [2, 420]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, {}, [2, 421, 422]),
    ],
    ids=["chatml", "named", "phi", "harmony"],
)
def test_an_answer_stops_at_the_named_tokens_and_at_those_that_end_a_turn(tmp_path, extra, named, stops):
    assert list(card_of(sentencepiece_file(tmp_path, extra, **named)).eos_token_ids) == stops


def test_an_ordinary_token_that_a_file_names_as_bos_stays_text(tmp_path):
    comma = tiny_values()["tokenizer.ggml.tokens"].index(",")
    values = tiny_values() | {"tokenizer.ggml.bos_token_id": comma, "tokenizer.ggml.add_bos_token": False}
    assert text_of(write_gguf(tmp_path / "a.gguf", values)).tokenizer.decode([comma], True) == ","


def test_the_template_and_sampling_defaults_come_from_the_file(tmp_path, tiny):
    file = write_gguf(tmp_path / "a.gguf", tiny_values() | {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    messages = [Message(role="user", content="THE ENDING </s>")]
    assert text_of(file).encode(None, messages, 99) == text_of(tiny).encode(None, messages, 99)
    assert dict(card_of(file).sampling_defaults) == pytest.approx({"temperature": 0.6, "top_k": 20})


def test_another_tokenizer_stands_in_for_an_unknown_one_and_the_template_stays(tmp_path, tiny):
    values = tiny_values() | {"tokenizer.ggml.pre": "new", "tokenizer.chat_template": "{{ messages }}"}
    file, other = write_gguf(tmp_path / "a.gguf", values), tmp_path / "other"
    other.mkdir()
    (other / "tokenizer.json").write_bytes((tiny / "tokenizer.json").read_bytes())
    card = card_of(file, tokenizer=str(other))
    assert (card.chat_template, list(card.eos_token_ids)) == ("{{ messages }}", [1])
    assert list(encode(text_of(file, tokenizer=str(other)), "ENDING")) == [0, 262]
