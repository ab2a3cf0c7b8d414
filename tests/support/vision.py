"""Tiny random vision-language checkpoints, pictures for them, and transformers as their oracle."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch.nn.functional import pad
from transformers.image_transforms import convert_to_rgb

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.tokenizers import BOS, EOS, byte_level
from tokenloom.protocol.request import Message
from tokenloom.protocol.tokens import Sampling, TokenRequest
from tokenloom_router.text.chat.images import check_images, place_images
from tokenloom_router.text.model_text import ModelText

IMAGE_ID = 263
# Like the published ones, it drops a content that is not a list of parts, and leaves BOS to the tokenizer.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}assistant:"
)
_TEXT = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCAB_SIZE, "pad_token_id": None}
_TEXT |= {"bos_token_id": BOS, "eos_token_id": EOS, "max_position_embeddings": 8192}
_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
_VISION |= {"image_size": 24, "patch_size": 4}


def save_vision(folder, family, text=(), vision=(), pictures=(), seed=0, **options):
    """Idefics3's tiles have 9 tokens, in a grid of up to 3 by 3. LLaVA's one tile has 36."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(), bos_token="<s>", eos_token="</s>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>", "<fake_token_around_image>"]})
    text, vision, pictures = _TEXT | dict(text), _VISION | dict(vision), dict(pictures)
    if family == "llava":
        siglip = vision.setdefault("model_type", "clip_vision_model").startswith("siglip")
        kind = pictures.pop("kind", "Siglip" if siglip else "CLIP")
        square = {"height": 24, "width": 24}
        sizes = {"size": square} if siglip else {"size": {"shortest_edge": 27}, "crop_size": square}
        processor = transformers.LlavaProcessor(
            getattr(transformers, f"{kind}ImageProcessorPil")(**sizes | pictures),
            tokenizer,
            patch_size=4,
            vision_feature_select_strategy=options.get("vision_feature_select_strategy", "default"),
            num_additional_image_tokens=int(not siglip),
            chat_template=TEMPLATE,
        )
    else:
        sizes = {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 24}}
        cutter = transformers.Idefics3ImageProcessorPil(**sizes | pictures)
        processor = transformers.Idefics3Processor(cutter, tokenizer, image_seq_len=9, chat_template=TEMPLATE)
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, image_token_id=IMAGE_ID, **options
    )
    model, generator = transformers.AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.15 + is_gain
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Oracle(folder, model.eval(), processor)


class Oracle:
    def __init__(self, folder, model, processor):
        self.folder, self.model, self.processor = folder, model, processor

    def inputs(self, messages):
        def parts(message):
            content = message["content"]
            return [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else {"type": "image", "image": Image.fromarray(their_pixels(part))}
                for part in (*message.get("images", ()), *([content] if isinstance(content, str) else content))
            ]

        turns = [{"role": message["role"], "content": parts(message)} for message in messages]
        return self.processor.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    @torch.inference_mode()
    def worst_error(self, messages, prompt_logprobs, logprobs):
        """Over the scores of a whole prompt and its answer. The prompt must have the processor's ids."""
        inputs, scores = self.inputs(messages), [*prompt_logprobs, *logprobs]
        prompt = inputs.pop("input_ids")
        assert [score.token_id for score in prompt_logprobs] == prompt[0].tolist()
        ids = torch.tensor([[score.token_id for score in scores]])
        pixels = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
        kinds = {key: pad(value, (0, len(logprobs))) for key, value in inputs.items() if key.endswith("type_ids")}
        expected = self.model(input_ids=ids, **pixels, **kinds, use_cache=False).logits[0, :-1].double().log_softmax(-1)
        ours = torch.tensor([score.logprob for score in scores[1:]]).double()
        return (expected.gather(1, ids[0, 1:, None])[:, 0] - ours).abs().max().item()


def their_pixels(data):
    return convert_to_rgb(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), return_numpy=True)


def picture(width=50, height=31, seed=0, mode="RGB", format="PNG", orientation=None, **options):
    """Noise, so that a pixel out of place shows."""
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 4), dtype=np.uint8)
    image, file = Image.fromarray(noise if "A" in mode else noise[..., :3]).convert(mode), io.BytesIO()
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    image.save(file, format, **options)
    return file.getvalue()


def ask(*images, content="What is this?"):
    return [{"role": "user", "content": content, "images": list(images)}]


def image_request(engine, messages, max_tokens=6, n=1, priority=0, cache_salt="", **sampling):
    """What a router would send."""
    card, turns = engine.card, [_message(**message) for message in messages]
    images = check_images(turns, card.max_image_pixels)
    prompt = ModelText(card).encode(None, turns, card.max_model_len, images=images)
    settings = Sampling(max_tokens=max_tokens, **{"logprobs": 0, "logit_bias": {IMAGE_ID: -100}} | sampling)
    placed = place_images(card.image_rule, prompt, images) if images else ()
    return TokenRequest(prompt, settings, dict.fromkeys(range(n), ()), priority, cache_salt, placed)


def _message(role, content, images=()):
    return Message(role, content, images=images) if isinstance(content, str) else Message(role, parts=content)


def edit_preprocessor(folder, **changes):
    path = folder / "processor_config.json"
    content = json.loads(path.read_text())
    content["image_processor"] |= changes
    path.write_text(json.dumps(content))
