"""The built-in families that take more than text."""

from tokenloom_worker.inputs.contracts import ImageInput, extreme_images
from tokenloom_worker.inputs.families.gemma3 import Gemma3Images
from tokenloom_worker.inputs.families.gemma4 import Gemma4Images
from tokenloom_worker.inputs.families.idefics3 import Idefics3Images
from tokenloom_worker.inputs.families.llava import LlavaImages
from tokenloom_worker.inputs.families.qwen import QwenImages

_QWEN = ImageInput(QwenImages, extreme_images, optional=True)

BUILT_IN = (
    ("gemma3", ImageInput(Gemma3Images, extreme_images, optional=True)),
    ("gemma4", ImageInput(Gemma4Images, extreme_images, optional=True)),
    ("idefics3", ImageInput(Idefics3Images, extreme_images)),
    ("llava", ImageInput(LlavaImages, extreme_images)),
    ("qwen3_5", _QWEN),
    ("qwen3_5_moe", _QWEN),
    ("qwen3_vl", _QWEN),
    ("qwen3_vl_moe", _QWEN),
    ("smolvlm", ImageInput(Idefics3Images, extreme_images)),
)
