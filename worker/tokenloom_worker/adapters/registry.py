"""Which adapters there are: those named at start-up, and whatever lies in the adapter folder now."""

import contextlib
import os
from pathlib import Path

from tokenloom.config.adapters import AdapterOptions
from tokenloom.errors import NotFoundError, StartupError, quote
from tokenloom_worker.adapters.files import AdapterFolder, fetch_adapter
from tokenloom_worker.weights.hub import HubSettings


class Registry:
    def __init__(self, named: dict[str, AdapterFolder], folder: Path | None = None) -> None:
        self.named, self._folder = named, folder

    @staticmethod
    def of(options: AdapterOptions, model_name: str) -> "Registry":
        hub, named = HubSettings.for_others(options), {}
        for name, _, place in (each.partition("=") for each in options.adapter):
            if name in named or name == model_name:
                raise StartupError(f"--adapter {name}: another adapter or the model has that name")
            try:
                named[name] = fetch_adapter(name, place, hub)
            except StartupError as error:
                raise StartupError(f"--adapter {name}: {error}") from None
        folder = Path(options.adapter_dir).expanduser().absolute() if options.adapter_dir else None
        if folder and not folder.is_dir():
            raise StartupError(f"--adapter-dir is {options.adapter_dir}, which is not a folder")
        return Registry(named, folder)

    def names(self) -> list[str]:
        names = set(self.named)
        if self._folder:
            with contextlib.suppress(OSError), os.scandir(self._folder) as entries:
                found = (each for each in entries if (self._inside(each.name) if each.is_symlink() else each.is_dir()))
                names.update(each.name for each in found if _is_name(each.name))
        return sorted(names)

    def find(self, name: str) -> AdapterFolder:
        if name in self.named:
            return self.named[name]
        if _is_name(name) and (path := self._inside(name)):
            return AdapterFolder(name, path)
        raise NotFoundError(f"adapter {quote(name)} is not served")

    def _inside(self, name: str) -> Path | None:
        """A link may lead to another place in the folder, but not out of it."""
        with contextlib.suppress(OSError, RuntimeError):  # a name that is too long, or a loop of links
            if self._folder and (root := self._folder.resolve()) in (path := (root / name).resolve()).parents:
                return path if path.is_dir() else None
        return None


def _is_name(name: str) -> bool:
    """Hidden folders are not served, so a copy can be made in one and then renamed."""
    return bool(name) and name.isprintable() and not name.startswith(".") and "/" not in name
