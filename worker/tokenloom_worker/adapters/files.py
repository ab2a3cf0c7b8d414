"""An adapter's folder: which files it has, and whether they have changed."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.text.files import READERS, TOOL_TEMPLATE
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.source import Folder, open_source, read_json

CONFIG = "adapter_config.json"
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # where ChatGLM's P-tuning saves
PREFIX_ENCODER = "transformer.prefix_encoder."
VOCABULARY = (*READERS, "merges.txt")
TEMPLATES = ("chat_template.jinja", "chat_template.json", TOOL_TEMPLATE)
TOKENIZER = (*VOCABULARY, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEXT = (*TOKENIZER, *TEMPLATES, "generation_config.json")
_ALL = (CONFIG, "config.json", *PEFT_WEIGHTS, *MODEL_WEIGHTS, *TEXT)

State = dict[str, tuple[int, int, int, int]]  # of each file that exists; the first number is its size


@dataclass(frozen=True)
class AdapterFolder:
    name: str  # for messages, which clients see
    path: Path

    @property
    def source(self) -> Folder:
        return Folder(self.name, self.path)

    def state(self) -> State:
        """It changes whenever a file does."""
        state = {}
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            for entry in (entry for entry in entries if entry.name in _ALL):
                with contextlib.suppress(OSError):  # a link to nothing
                    status = entry.stat()
                    state[entry.name] = (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        return state

    def read(self, file: str) -> Tensor:
        """Its bytes."""
        try:
            if not (self.path / file).is_file():  # opening a pipe would never end
                raise StartupError(f"{file} is not a file")
            with (self.path / file).open("rb") as opened:
                content = torch.empty(os.fstat(opened.fileno()).st_size, dtype=torch.uint8)
                return content[: opened.readinto(content.numpy().data)]
        except OSError as error:
            raise StartupError(f"cannot read {file}: {error.strerror}") from None

    def digest(self, files: Iterable[str], at_hand: Mapping[str, Tensor] | None = None) -> str:
        """`at_hand` are the bytes of further files, which were read already."""
        digest, at_hand = hashlib.sha256(), at_hand or {}
        for file in sorted([*files, *at_hand]):
            content = at_hand[file] if file in at_hand else self.read(file)
            digest.update(file.encode() + hashlib.sha256(content.numpy().data).digest())
        return digest.hexdigest()[:32]


def fetch_adapter(name: str, place: str, hub: HubSettings, subfolder: str | None = None) -> AdapterFolder:
    """`place` is a folder or a hub name, whose files are downloaded now."""
    source = open_source(place, hub, subfolder, [CONFIG, "config.json"])  # ChatGLM's P-tuning has only the second
    peft = source.find(CONFIG, essential=True)
    p_tuned = not peft and (read_json(source, "config.json") or {}).get("pre_seq_len")
    if not (config := source.find("config.json") if p_tuned else peft):
        raise StartupError(f"{source.name} is no adapter: it has no {CONFIG}")
    next(filter(source.find, PEFT_WEIGHTS if peft else MODEL_WEIGHTS), None)
    for file in TEXT:
        source.find(file)
    return AdapterFolder(name, config.parent)
