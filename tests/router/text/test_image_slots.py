"""Images under templates and formats that know nothing of them, and the router's bound on their bytes."""

from dataclasses import replace

import pytest

from tests.support.tokenizers import BOS, byte_level
from tests.support.vision import IMAGE_ID
from tokenloom.errors import InvalidArgumentError, ResourceExhaustedError
from tokenloom.protocol.images import ImageRule
from tokenloom.protocol.request import Message
from tokenloom.protocol.text_rules import ChatFormat
from tokenloom.protocol.tokens import ModelCard
from tokenloom_router.fleet.admission import Admission
from tokenloom_router.text.chat.images import CheckedImage, place_images
from tokenloom_router.text.model_text import ModelText

TOKENIZER = byte_level()
TOKENIZER.add_special_tokens(["<image>"])
RULE = ImageRule(token="<image>", token_id=IMAGE_ID, tile_tokens=2, tile_size=8)
IMAGES = [CheckedImage(b"", b"", (5, 5))] * 2
MESSAGES = [Message("user", "Hi", [b"", b""])]


def text_for(rule=RULE, **chat):
    sizes = {"max_model_len": 99, "vocab_size": 300, "max_batch_size": 1, "reproducible": True}
    empty = dict.fromkeys(("name", "fingerprint", "dtype", "device", "kernels", "chat_template"), "")
    empty |= dict.fromkeys(("sentencepiece", "chat_format", "infilling"))
    empty |= {"eos_token_ids": (), "sampling_defaults": {}, "special_tokens": {"bos_token": "<s>"}}
    return ModelText(ModelCard(**sizes | empty | chat, tokenizer=TOKENIZER.to_str(), image_rule=rule))


@pytest.mark.parametrize(
    "chat",
    [
        {"chat_template": "<s>U:{{ messages[0].content }};"},
        {"chat_template": "<s>{{ 'U:' + messages[0].content }};"},
        {"chat_format": ChatFormat(name="plain", opening=f"{{{BOS}}}", user="U:{text};")},
    ],
)
def test_without_a_template_for_parts_each_image_gets_a_line_before_the_text(chat):
    prompt = text_for(**chat).encode(None, MESSAGES, 99, images=IMAGES)
    assert prompt == TOKENIZER.encode("U:<image><image>\n<image><image>\nHi;").ids
    assert [image.tile_starts for image in place_images(RULE, prompt, IMAGES)] == [[3], [6]]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (replace(RULE, slot="<s><image></s>"), "<s><image><image></s>"),  # as Qwen's, whose template writes the markers
        (replace(RULE, slot="</s>", before_whole="\n</s>"), "\n</s><image><image>"),  # as Gemma 3's
    ],
)
def test_without_a_template_for_parts_an_image_still_gets_its_familys_markers(rule, expected):
    prompt = text_for(rule, chat_template="<s>{{ messages[0].content }}").encode(None, MESSAGES, 99, images=IMAGES)
    assert prompt == TOKENIZER.encode(f"{expected}\n{expected}\nHi").ids


def test_images_that_a_template_or_a_tokenizer_loses_are_reported():
    with pytest.raises(InvalidArgumentError, match=r"has 2 images, but .* room for 1"):
        text_for(chat_template="<image>").encode(None, MESSAGES, 99, images=IMAGES)
    with pytest.raises(InvalidArgumentError, match="need 4 tokens of id 5, but the model's tokenizer made 0"):
        place_images(replace(RULE, token_id=5), [IMAGE_ID] * 4, IMAGES)


def test_a_queue_full_of_images_refuses_more_of_them_but_takes_text():
    admission = Admission(lambda _: 0, max_queue=10, max_image_bytes=100)
    with admission.admit(1, 150), admission.admit(1), pytest.raises(ResourceExhaustedError, match="of images"):
        admission.admit(1, 1).__enter__()
    with admission.admit(1, 60), admission.admit(1, 40), pytest.raises(ResourceExhaustedError, match="of images"):
        admission.admit(1, 1).__enter__()


IN_ORDER = Message("user", parts=["Is", b"", "like <image>", b"", "?"])
PARTS = "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"


@pytest.mark.parametrize(
    ("chat", "gap"),
    [
        ({"chat_template": PARTS}, ""),
        ({"chat_template": "<s>{{ messages[0].content }}"}, "\n"),
        ({"chat_format": ChatFormat(name="plain", opening=f"{{{BOS}}}", user="{text}")}, "\n"),
    ],
)
def test_images_keep_their_places_and_a_spelled_placeholder_is_text(chat, gap):
    first, second, last = (
        byte_level().encode(text, add_special_tokens=False).ids
        for text in (f"Is{gap}", f"{gap}like <image>{gap}", f"{gap}?")
    )
    expected = [BOS, *first, IMAGE_ID, IMAGE_ID, *second, IMAGE_ID, IMAGE_ID, *last]
    assert text_for(**chat).encode(None, [IN_ORDER], 99, images=IMAGES) == expected
