"""A model's files, in a folder or on the Hugging Face hub, asked for by name."""

import json
import logging
import re
from pathlib import Path
from typing import Any, Protocol

from tokenloom.errors import StartupError

log = logging.getLogger(__name__)


class Source(Protocol):
    name: str

    def find(self, file: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""


def open_source(model: str) -> Source:
    path = Path(model).expanduser()
    if path.is_dir():
        return _Folder(model, path)
    if path.exists():
        raise StartupError(f"model {model!r} is a file; give the folder that holds config.json")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise StartupError(f"model {model!r} is neither a folder nor a hub name such as owner/model")
    return _Hub(model)


def read_text(source: Source, file: str) -> str | None:
    path = source.find(file)
    try:
        return None if path is None else path.read_text(encoding=json.detect_encoding(path.read_bytes()[:4]))
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {file} of {source.name}: {error}") from None


def read_json(source: Source, file: str) -> dict[str, Any] | None:
    text = read_text(source, file)
    if text is None:
        return None
    try:
        content = json.loads(text)
    except ValueError as error:
        raise StartupError(f"{file} of {source.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{file} of {source.name} must hold a JSON object")
    return content


class _Folder:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._path = path

    def find(self, file: str) -> Path | None:
        return self._path / file if (self._path / file).is_file() else None


class _Hub:
    """Never lists the repository, which mirrors often do not allow."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import try_to_load_from_cache

        self.name = name
        self._used_before = isinstance(try_to_load_from_cache(name, "config.json"), str)
        self._revision: str | None = None  # fixed by the first file, so that all come from one commit

    def find(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.GatedRepoError:
            raise StartupError(f"{self.name} is gated: accept its terms on the hub, then set HF_TOKEN") from None
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub client passes on the errors of its HTTP library
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if self._revision is None and status in (401, 403, 404):
                raise StartupError(
                    f"model {self.name!r} is not a folder, and the hub has no such model (HTTP {status}); "
                    "check the name, or set HF_TOKEN if it is private"
                ) from None
            # With the hub out of reach, a model that has been here before consists of what is cached.
            if status == 404 or (self._used_before and isinstance(error, errors.LocalEntryNotFoundError)):
                log.debug("%s has no %s: %s", self.name, file, cause)
                return None
            reason = str(cause or error).partition("\n")[0]
            raise StartupError(f"cannot download {file} of {self.name}: {reason}") from None
        self._revision = self._revision or path.parent.name
        return path
