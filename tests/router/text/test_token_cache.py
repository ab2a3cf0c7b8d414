"""The router's cache of token ids. The oracle is the same chat without it."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers

from tests.router.text.test_user_text import MARKERS, TURNS, text_for
from tests.support.tokenizers import byte_level, sentencepiece
from tests.support.vocabularies import text_of, trained, write
from tokenloom.protocol.request import Message
from tokenloom_router.text.chat.options import TemplateOptions
from tokenloom_router.text.tokenizers import cache

BITS = ["word", " ", "  ", "\n", "\n\n", "é", "e\u0301", "世界", "<", "|>", "x", "Hello there. " * 12]


def model(tokenizer, others=(), normalizer=None, **flags):
    tokenizer.add_tokens([*(AddedToken(text, **{"special": True} | flags) for text in MARKERS), *others])
    if normalizer:
        tokenizer.normalizer = normalizer
    return text_for(TURNS, tokenizer)


def marking_the_start():
    definition = json.loads(sentencepiece().to_str())
    definition["normalizer"] = None
    definition["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    return Tokenizer.from_str(json.dumps(definition))


def from_a_model_file(folder):
    config = {"chat_template": TURNS, "additional_special_tokens": MARKERS[:2]}
    return text_of(write(folder, {"tokenizer.model": trained(control=tuple(MARKERS[:2]))}, tokenizer_config=config))


KINDS = {
    "byte level": lambda _: model(byte_level(), normalizer=normalizers.NFC()),
    "sentencepiece": lambda _: model(sentencepiece()),
    "a space at the start alone": lambda _: model(marking_the_start()),
    "stripping": lambda _: model(byte_level(), lstrip=True, rstrip=True),
    "single words": lambda _: model(byte_level(), single_word=True),
    "normalized": lambda _: model(byte_level(), normalizer=normalizers.Strip(), special=False, normalized=True),
    "inside another": lambda _: model(byte_level(), [AddedToken("x<|im_end|>\n", normalized=False)]),
    "overlapping another": lambda _: model(byte_level(), [AddedToken("x<", normalized=False)]),
    "a model file": from_a_model_file,
}


def encode(text, messages, salt):
    return text.encode(None, messages, 100_000, options=TemplateOptions(cache_salt=salt))


@pytest.mark.parametrize("spelled", [[], ["<|im_end|>"]], ids=["plain", "spelling a token"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_turn_gets_the_ids_that_it_would_get_without_the_cache(kind, spelled, tmp_path):
    text, draw, messages = KINDS[kind](tmp_path), random.Random(0), []
    for turn in range(24):
        content = "".join(draw.choices([*BITS, *spelled], k=draw.randrange(30)))
        messages.append(Message(("user", "assistant")[turn % 2], content))
        assert encode(text, messages, "") == encode(text, messages, None)


def test_only_the_new_messages_are_tokenized_and_only_under_the_same_salt(monkeypatch):
    text, seen = model(byte_level()), []
    original = text.tokenizer.encode
    monkeypatch.setattr(text.tokenizer, "encode", lambda part, markers: seen.append(part) or original(part, markers))
    messages = [Message("user", f"{word} " * 100) for word in ("first", "second", "third")]

    def tokenized(count, salt):
        seen.clear()
        encode(text, messages[:count], salt)
        return [word for word in ("first", "second", "third") if word in "".join(seen)]

    assert tokenized(2, "a") == ["first", "second"]
    assert tokenized(3, "a") == ["third"]
    assert tokenized(3, "b") == ["first", "second", "third"]


def test_the_store_drops_what_was_used_longest_ago_to_stay_within_its_size():
    store = cache.TokenStore(2 * (4000 + 256))
    for key in (b"a", b"b", b"a", b"c"):
        store.get(key, lambda: [1] * 1000)
    assert [store.get(key, lambda: [2])[0] for key in (b"a", b"c", b"b")] == [1, 1, 2]
