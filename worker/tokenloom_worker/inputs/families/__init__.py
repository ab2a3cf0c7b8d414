"""The built-in families that take more than text."""

from tokenloom_worker.inputs.contracts import ImageInput, extreme_images
from tokenloom_worker.inputs.families.idefics3 import Idefics3Images
from tokenloom_worker.inputs.families.llava import LlavaImages

BUILT_IN = (
    ("idefics3", ImageInput(Idefics3Images, extreme_images)),
    ("llava", ImageInput(LlavaImages, extreme_images)),
    ("smolvlm", ImageInput(Idefics3Images, extreme_images)),
)
