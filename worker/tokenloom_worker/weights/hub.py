"""Files on the Hugging Face hub. A repository is never listed, which mirrors often do not allow."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenloom.config.model import HubOptions
from tokenloom.errors import StartupError

log = logging.getLogger(__name__)

_BUSY = (429, 500, 502, 503, 504)  # HTTP statuses
_LONGEST_REASON = 400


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
            return StartupError(f"{self.name} has no {file}")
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
