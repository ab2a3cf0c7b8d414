"""A checkpoint with a LoRA worked into its weights as they are read, and so before they are quantized."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tokenloom.config.adapters import AdapterOptions
from tokenloom.errors import StartupError
from tokenloom_worker.adapters.base import stored_name, stored_rows
from tokenloom_worker.adapters.files import TEXT, AdapterFolder, fetch_adapter
from tokenloom_worker.adapters.folding import Folding, pieces
from tokenloom_worker.adapters.modules import Modules
from tokenloom_worker.adapters.reading import import_peft, read_adapter
from tokenloom_worker.adapters.rescaled import find_rescaling
from tokenloom_worker.adapters.text import TextReader, count_tokens
from tokenloom_worker.adapters.tuning import Edit, Tuning
from tokenloom_worker.weights.checkpoint import Checkpoint, Region, Shapes, TensorInfo
from tokenloom_worker.weights.hub import HubSettings


@dataclass(frozen=True)
class Merge:
    folder: AdapterFolder
    tuning: Tuning
    digest: str
    modules: Modules  # of the base
    vocab_size: int
    has_text: bool  # files of its own, such as a tokenizer


def read_merge(options: AdapterOptions, modules: Modules, text: TextReader) -> Merge:
    assert options.merge_adapter
    import_peft()
    try:
        folder = fetch_adapter(options.merge_adapter, options.merge_adapter, HubSettings.for_others(options))
        tuning, digest = read_adapter(folder, state := folder.state(), modules)
        if tuning.kind != "lora":
            raise StartupError(f"it is a learned {tuning.kind}, which changes no weight; give it as MODEL or --adapter")
        if rescaled := find_rescaling(text.source):
            rescaled.check(tuning)
        size, has_text = tuning.vocab_size or modules.spec.vocab_size, not state.keys().isdisjoint(TEXT)
        if has_text:
            base = text.read()
            size = count_tokens(size, text.under(folder.source, base).read(), base)
    except StartupError as error:
        raise StartupError(f"--merge-adapter cannot be used: {error}") from None
    return Merge(folder, tuning, digest, modules, size, has_text)


class MergedCheckpoint:
    """It has a head of its own whenever the adapter touches either table. The loader ties them again if they match."""

    def __init__(self, base: Checkpoint, merge: Merge) -> None:
        own = [merge.folder.path / file for file in sorted(merge.folder.state())]
        self.dtype, self.paths = base.dtype, [*base.paths, *own]
        self._base, self._merge = base, merge
        modules, self._edits = merge.modules, dict(merge.tuning.edits)
        if merge.vocab_size != modules.spec.vocab_size or not self._edits.keys().isdisjoint(modules.by_token):
            self._edits = dict.fromkeys(modules.by_token, Edit()) | self._edits
        self._stored = {module: stored_name(module, modules, base) for module in self._edits}
        self._foldings: dict[str, Folding] = {}
        for module, edit in self._edits.items():
            shape, stored = modules.shapes[module], self._stored[module]
            info = base.info(f"{stored}.weight")
            if shape.kind != "norm" and not (info and info.is_float):
                raise StartupError(f"--merge-adapter needs {module} in floats; a quantized checkpoint takes --adapter")
            if edit.extra_bias is not None and not shape.bias:
                raise StartupError(f"--merge-adapter cannot give {module} a bias (lora_bias); --adapter can")
            self._foldings[module] = Folding(edit, shape, partial(stored_rows, base, stored, shape))

    @property
    def checksums(self) -> dict[str, int]:
        return {**self._base.checksums, "merged adapter": int(self._merge.digest[:15], 16)}

    def __contains__(self, name: str) -> bool:
        return name in self._base or self.info(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._base, *(f"{each}.weight" for each in self._edits)]))

    def info(self, name: str) -> TensorInfo | None:
        module = name.rpartition(".")[0]
        info = self._base.info(self._base_name(name))
        if info and module in self._merge.modules.by_token:
            return replace(info, shape=(self._merge.vocab_size, *info.shape[1:]))
        return info

    def expect(self, shapes: Shapes) -> None:
        modules, stored = self._merge.modules, {}
        for name, shape in shapes.items():
            grown = name.rpartition(".")[0] in modules.by_token and isinstance(shape, tuple)
            stored[self._base_name(name)] = (modules.spec.vocab_size, *shape[1:]) if grown else shape  # type: ignore[index]
        self._base.expect(stored)

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        module, _, kind = name.rpartition(".")
        if module not in self._edits or kind not in ("weight", "bias"):
            return self._base.read(name, regions)
        folding, edit = self._foldings[module], self._edits[module]
        rows = self._merge.vocab_size if module in self._merge.modules.by_token else folding.shape.rows
        if kind == "weight" and folding.shape.kind != "norm":
            return [self._weight(folding, rows, region) for region in regions]
        own = edit.bias if kind == "bias" else edit.weight
        vector = (self._base.read(name)[0] if own is None else own).to(torch.float32, copy=True)
        vector = torch.cat([vector, vector.double().mean().float().expand(max(rows - len(vector), 0))])
        if kind == "bias" and edit.extra_bias is not None:
            vector[: len(edit.extra_bias)] += edit.scale * edit.extra_bias
        return [vector[:rows][region] for region in regions]

    def _weight(self, folding: Folding, count: int, region: Region) -> Tensor:
        whole = (*region, slice(None), slice(None))[:2]
        rows, columns = whole[::-1] if folding.shape.transposed else whole
        weight = torch.empty(len(range(count)[rows]), len(range(folding.shape.depth)[columns]))
        first = range(count)[rows].start
        for piece in pieces(range(count)[rows], folding.shape.depth):
            weight[piece.start - first : piece.stop - first] = folding.merged(piece)[:, columns]
        return weight.T if folding.shape.transposed else weight

    def _base_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        return f"{self._stored.get(module, module)}.{kind}" if kind == "weight" else name
