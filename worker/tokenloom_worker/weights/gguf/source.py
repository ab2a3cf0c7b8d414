"""A GGUF model as a `Source`. It holds the small files of a checkpoint, made from its metadata."""

import json
from pathlib import Path

from tokenloom.errors import StartupError
from tokenloom_worker.weights.containers.gguf_file import GgufTensor, RandomAccess, read_header
from tokenloom_worker.weights.gguf.config import Architecture, find_architecture, translate_config
from tokenloom_worker.weights.gguf.files import PART, find_parts
from tokenloom_worker.weights.gguf.metadata import Metadata
from tokenloom_worker.weights.gguf.tokenizer import GgufText
from tokenloom_worker.weights.hub import HubSettings

_OTHER_KINDS = {
    "mmproj": "is an mmproj file, which holds only a model's vision or audio encoder; give the model's own GGUF file",
    "adapter": "is a LoRA adapter in GGUF, which is not read; serve its base, and give peft's files as --adapter",
    "imatrix": "is an importance matrix for llama-quantize; give the model's own GGUF file",
    "controlvector": "is a control vector; give the model's own GGUF file",
}


class GgufSource:
    """Opening it reads only headers."""

    def __init__(self, name: str, settings: HubSettings, subfolder: str = "") -> None:
        self.name = name
        self.files = find_parts(name, settings, subfolder)
        self.tensors: dict[str, GgufTensor] = {}
        for index, file in enumerate(self.files):
            header = read_header(file)
            metadata = Metadata(file.name, header.values)
            _require_part(file, metadata, index, len(self.files))
            if index == 0:
                self.metadata = metadata
                _require_model(metadata)
            self.tensors |= header.tensors
        self._text = GgufText(self.metadata)
        if (listed := self.metadata.count("split.tensors.count", 0, least=0)) not in (0, len(self.tensors)):
            raise StartupError(
                f"the parts of {name} have {len(self.tensors)} tensors, where the first says {listed}; "
                "download them all again, from one place"
            )

    @property
    def architecture(self) -> Architecture:
        return find_architecture(self.metadata)

    def find(self, file: str, essential: bool = False) -> Path | None:
        return None

    def held(self, file: str) -> bytes | None:
        if file == "config.json":
            return json.dumps(translate_config(self.metadata, self.tensors)).encode()
        return self._text.make(file)


def _require_part(file: RandomAccess, metadata: Metadata, index: int, count: int) -> None:
    number, total = metadata.count("split.no", 0, least=0) + 1, metadata.count("split.count", 1, least=0) or 1
    if (number, total) == (index + 1, count):
        return
    advice = "download it again" if PART.search(file.name) else f"its name must end in -{number:05}-of-{total:05}.gguf"
    raise StartupError(f"{file.name} holds part {number} of {total} of a model, unlike what its name says; {advice}")


def _require_model(metadata: Metadata) -> None:
    architecture = metadata.text("general.architecture", "")
    for kind in (metadata.text("general.type", ""), "mmproj" if architecture == "clip" else architecture):
        if kind in _OTHER_KINDS:
            raise StartupError(f"{metadata.file} {_OTHER_KINDS[kind]}")
