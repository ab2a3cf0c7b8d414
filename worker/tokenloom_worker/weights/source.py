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

    def find(self, file: str, essential: bool = False) -> Path | None:
        """The file on this machine, or None if the model has no such file.

        Where that cannot be found out, an `essential` file is an error and any other a warning.
        """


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

    def find(self, file: str, essential: bool = False) -> Path | None:
        return self._path / file if (self._path / file).is_file() else None


class _Hub:
    """Never lists the repository, which mirrors often do not allow."""

    def __init__(self, name: str) -> None:
        import huggingface_hub as hub

        self.name = name
        self._commit: str | None = None  # all files come from this one; None if the hub is out of reach
        try:
            # Asked once and without retries: the client would spend half a minute on each absent file.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=10)
            # By branch, so that the cache notes which commit that is.
            self._commit = Path(hub.hf_hub_download(name, "config.json")).parent.name
        except Exception as error:  # the hub client passes on the errors of its HTTP library
            if not isinstance(hub.try_to_load_from_cache(name, "config.json"), str):
                raise self._failure("config.json", error) from None
            log.warning("using the cached copy of %s, since the hub did not answer for it: %s", name, _reason(error))

    def find(self, file: str, essential: bool = False) -> Path | None:
        import huggingface_hub as hub

        if self._commit is None:
            cached = hub.try_to_load_from_cache(self.name, file)  # a path, a recorded absence, or None
            if cached is None and essential:
                raise StartupError(f"the download of {self.name} is incomplete, and the hub is out of reach")
            if cached is None:
                log.warning("%s is not in the cache; going on as if %s had none", file, self.name)
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self._commit))
        except Exception as error:
            if _status(error) == 404:
                return None
            raise self._failure(file, error) from None

    def _failure(self, file: str, error: Exception) -> StartupError:
        from huggingface_hub.errors import GatedRepoError

        if isinstance(error, GatedRepoError):
            return StartupError(f"{self.name} is gated: accept its terms on the hub, then set HF_TOKEN")
        if file == "config.json" and _status(error) in (401, 403, 404):
            return StartupError(
                f"model {self.name!r} is not a folder, and the hub has no such model (HTTP {_status(error)}); "
                "check the name, or set HF_TOKEN if it is private"
            )
        return StartupError(f"cannot download {file} of {self.name}: {_reason(error)}")


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


def _reason(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]
