"""Log lines on standard error."""

import logging


def configure_logging(role: str, level: str) -> None:
    # Libraries stay at warnings: at info, the hub client logs every HTTP request.
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {role}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own
    for package in ("tokenloom", "tokenloom_router", "tokenloom_worker"):
        logging.getLogger(package).setLevel(level.upper())
