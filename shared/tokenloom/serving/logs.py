"""Log lines on standard error, as text or as JSON. What a call passes in `extra` becomes fields of its line."""

import json
import logging
import os
from datetime import UTC, datetime

# One line for each request that ends. Text logs are read by people, so there it takes the debug level.
request_log = logging.getLogger("tokenloom.requests")

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD and value not in ("", None)}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return super().formatMessage(record) + "".join(f" {name}={value!r}" for name, value in _fields(record).items())


class _Json(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logging(role: str, level: str, form: str = "text") -> None:
    as_json, handler = form == "json", logging.StreamHandler()
    handler.setFormatter(
        _Json(role) if as_json else _Text(f"%(asctime)s %(levelname)-7s {role}: %(message)s", "%H:%M:%S")
    )
    # Libraries stay at warnings: at info, the hub client logs every HTTP request.
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(as_json)
    if as_json and os.environ.get("GRPC_VERBOSITY") == "ERROR":  # gRPC's core can only write text
        os.environ["GRPC_VERBOSITY"] = "NONE"
    logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own
    for package in ("tokenloom", "tokenloom_router", "tokenloom_worker"):
        logging.getLogger(package).setLevel(level.upper())
    request_log.setLevel(logging.NOTSET if as_json or level == "debug" else logging.WARNING)


def log_format() -> str:
    """The one in use, for a child process."""
    return "json" if any(isinstance(each.formatter, _Json) for each in logging.root.handlers) else "text"


def adopt_logger(name: str) -> None:
    """For a library that has given its logger a handler of its own, when it was imported."""
    logger = logging.getLogger(name)
    logger.handlers, logger.propagate = [], True
