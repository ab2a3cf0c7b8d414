"""Files on the Hugging Face hub. Mirrors often do not list a repository, so only a GGUF tag needs that."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenloom.config.model import HubOptions
from tokenloom.errors import StartupError

log = logging.getLogger(__name__)

HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
GGUF_HINT = "if it has GGUF files, add the type that you want, as in {}:Q4_K_M"
_BUSY = (429, 500, 502, 503, 504)  # HTTP statuses
_LONGEST_REASON = 400
_RANGE_TIMEOUT = 30  # seconds


class NotCachedError(StartupError):
    """Whether the model has a file cannot be found out."""


@dataclass(frozen=True)
class HubSettings:
    """What is unset follows the hub client's variables and its stored login."""

    revision: str | None = None
    folder: str | None = None
    token: str | None = field(default=None, repr=False)
    offline: bool = False

    @staticmethod
    def of(options: HubOptions) -> "HubSettings":
        folder = options.download_dir and os.path.expanduser(options.download_dir)
        return HubSettings(options.revision, folder, options.hub_token, options.offline)

    @staticmethod
    def for_others(options: HubOptions) -> "HubSettings":
        """For any repository but MODEL's, which alone has --revision."""
        return replace(HubSettings.of(options), revision=None)


class Hub:
    def __init__(self, name: str, settings: HubSettings, marks: Sequence[str]) -> None:
        """The repository must have one of the files in `marks`."""
        import huggingface_hub as hub

        self.name = name
        self._settings = settings
        self._offline = settings.offline or hub.is_offline_mode()
        self._commit: str | None = None  # all files come from this one; None if the hub is out of reach
        self._outage = ""  # why it is
        cached = any(isinstance(self._cached(mark), str) for mark in marks)
        if self._offline:
            if not cached:
                raise StartupError(f"model {name!r} is neither a folder nor in the download cache, and this is offline")
            return
        try:
            self._commit = self._find_commit(marks, cached)
        except Exception as error:  # the hub client passes on the errors of its HTTP library
            if not cached:
                raise self._failure(marks[0], error) from None
            self._outage = _reason(error)
            log.warning("using the cached copy of %s, since the hub did not answer for it: %s", name, self._outage)

    def find(self, file: str, essential: bool = False) -> Path | None:
        if self._commit is None:
            cached = self._cached(file)
            # Offline, the cache is all there is, and other tools fill it without recording what is absent.
            if cached is None and not self._offline:
                raise NotCachedError(
                    f"the download of {self.name} is incomplete, and the hub is out of reach ({self._outage}); "
                    f"if the model has no {file}, start with --offline"
                )
            return Path(cached) if isinstance(cached, str) else None
        # A commit never changes, so neither a file nor a recorded absence needs asking for again.
        if (cached := self._cached(file, self._commit)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return self._download(file, self._commit)
        except Exception as error:
            if _status(error) == 404:
                return None
            raise self._failure(file, error) from None

    def _find_commit(self, marks: Sequence[str], cached: bool) -> str:
        absences = []
        for mark in marks:
            try:
                self._ask_once(mark, cached)
                # By branch, so that the cache notes which commit that is.
                return self._download(mark, self._settings.revision).parents[mark.count("/")].name
            except Exception as error:
                if _status(error) != 404:
                    raise
                absences.append(error)
        raise absences[0]

    def _ask_once(self, file: str, cached: bool) -> None:
        """Raises unless a download, which tries for half a minute, is worth starting."""
        import huggingface_hub as hub

        url = hub.hf_hub_url(self.name, file, revision=self._settings.revision)
        try:
            hub.get_hf_file_metadata(url, self._settings.token)
        except Exception as error:
            if cached or _status(error) not in _BUSY:
                raise

    def _download(self, file: str, revision: str | None) -> Path:
        import huggingface_hub as hub

        settings = self._settings
        return Path(
            hub.hf_hub_download(self.name, file, revision=revision, cache_dir=settings.folder, token=settings.token)
        )

    def _cached(self, file: str, commit: str | None = None) -> object:
        """A path, a recorded absence, or None."""
        import huggingface_hub as hub

        try:
            return hub.try_to_load_from_cache(self.name, file, self._settings.folder, commit or self._settings.revision)
        except (ValueError, OSError) as error:  # it checks both names
            raise StartupError(f"cannot look for {file} of {self.name} on the hub: {_reason(error)}") from None

    def _failure(self, file: str, error: Exception) -> StartupError:
        from huggingface_hub import errors

        causes = (error, error.__cause__)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            return StartupError(
                f"{self.name} is gated ({_reason(error)}): accept its terms, then set HF_TOKEN or --hub-token"
            )
        if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
            return StartupError(f"--revision is {self._settings.revision!r}, which {self.name} does not have")
        if isinstance(error, errors.RemoteEntryNotFoundError):
            hint = f"; {GGUF_HINT.format(self.name)}" * (file == "config.json")
            return StartupError(f"{self.name} has no {file}{hint}")
        unknown = _status(error) == 404 or any(isinstance(cause, errors.RepositoryNotFoundError) for cause in causes)
        if self._commit is None and unknown:
            return StartupError(
                f"model {self.name!r} is not a folder, and the hub has no such model ({_reason(error)}); "
                "check the name, or set HF_TOKEN if it is private; `tokenloom models` lists the presets"
            )
        hint = "; check that the token in HF_TOKEN or --hub-token is valid, and may read it"
        return StartupError(
            f"cannot download {file} of {self.name}: {_reason(error)}{hint * (_status(error) in (401, 403))}"
        )


class PartialHub(Hub):
    """A repository whose large files can be read in part, before they are downloaded."""

    def __init__(self, name: str, settings: HubSettings) -> None:
        import huggingface_hub as hub

        self.name, self._settings = name, settings
        self._offline = settings.offline or hub.is_offline_mode()
        self._commit, self._outage = None, "this is offline" * self._offline

    @property
    def listed(self) -> str:
        """For people: what `list_files` has listed."""
        return f"the download cache of {self.name} ({self._outage})" if self._outage else self.name

    def list_files(self) -> list[str]:
        """Those in the download cache, if the hub is out of reach."""
        import huggingface_hub as hub

        if not self._offline:
            try:
                found = hub.HfApi().model_info(self.name, revision=self._settings.revision, token=self._settings.token)
                self._commit = found.sha
                return [each.rfilename for each in found.siblings or ()]
            except Exception as error:
                if not self._cached_files():
                    advice = f"; where a mirror lists no files, name one, as in {self.name}:FILE.gguf"
                    raise StartupError(f"{self._failure('the list of files', error)}{advice}") from None
                self._use_cache(error)
        return self._cached_files()

    def locate(self, file: str) -> Path | int | None:
        """Its path if it is downloaded, or else its size. None if there is no such file."""
        import huggingface_hub as hub

        if not self._outage:
            try:
                url = hub.hf_hub_url(self.name, file, revision=self._commit or self._settings.revision)
                found = hub.get_hf_file_metadata(url, self._settings.token)
                self._commit = self._commit or found.commit_hash
                return Path(cached) if isinstance(cached := self._cached(file, self._commit), str) else found.size
            except hub.errors.RemoteEntryNotFoundError:
                return None
            except Exception as error:
                if not isinstance(self._cached(file), str):
                    raise self._failure(file, error) from None
                self._use_cache(error)
        if not isinstance(cached := self._cached(file), str):
            raise StartupError(f"{file} is not in {self.listed}")
        return Path(cached)

    def read_range(self, file: str, offset: int, count: int) -> bytes:
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url, content = hub.hf_hub_url(self.name, file, revision=self._commit), bytearray()
        headers = build_hf_headers(token=self._settings.token) | {"Range": f"bytes={offset}-{offset + count - 1}"}
        try:
            with hub.get_session().stream("GET", url, headers=headers, timeout=_RANGE_TIMEOUT) as response:
                hf_raise_for_status(response)
                skipped = 0 if response.status_code == 206 else offset  # a mirror may send the whole file
                for piece in response.iter_bytes():
                    content += piece[skipped:]
                    skipped = max(skipped - len(piece), 0)
                    if len(content) >= count:
                        return bytes(content[:count])
        except Exception as error:
            raise self._failure(file, error) from None
        raise StartupError(f"cannot download {file} of {self.name}: it ends before byte {offset + count}")

    def download(self, file: str) -> Path:
        try:
            path = self._download(file, self._settings.revision)  # by branch, so that the cache notes its commit
        except Exception as error:
            raise self._failure(file, error) from None
        if path.parents[file.count("/")].name != self._commit:
            raise StartupError(f"{self.name} has changed on the hub during this start; start again")
        return path

    def _use_cache(self, error: Exception) -> None:
        self._commit, self._outage = None, f"the hub did not answer: {_reason(error)}"
        log.warning("using %s", self.listed)

    def _cached_files(self) -> list[str]:
        import huggingface_hub as hub

        settings = self._settings
        try:
            where: dict[str, Any] = {"revision": settings.revision, "cache_dir": settings.folder, "allow_patterns": []}
            folder = Path(hub.snapshot_download(self.name, local_files_only=True, **where))
        except (OSError, ValueError):
            return []
        return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


def _reason(error: BaseException) -> str:
    """In one line, and in the hub's own words if it gave any."""
    if status := _status(error):
        said = getattr(error, "server_message", None) or getattr(error.__cause__, "server_message", None) or ""
        words = " ".join("".join(each if each.isprintable() else " " for each in said).split())
        return f"HTTP {status}: {words[:_LONGEST_REASON]}" if words else f"HTTP {status}"
    return str(error.__cause__ or error).strip().partition("\n")[0]
