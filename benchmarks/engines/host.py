"""A process that holds one peer, and answers a line of JSON with another: `python -m` this, MODULE and its options."""

import importlib
import json
import os
import sys
from dataclasses import asdict

import numpy as np

from benchmarks.harness.interface import Traffic


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    peer = importlib.import_module(sys.argv[1]).Peer(**json.loads(sys.argv[2]))
    print(json.dumps(peer.weight_bytes), file=replies, flush=True)
    for order in map(json.loads, sys.stdin):
        answers = []
        if "windows" in order:
            np.save(order["file"], np.concatenate([peer.logits(window)[:-1] for window in order["windows"]]))
        else:
            answers = [asdict(answer) for answer in peer.run(Traffic(**order))]
        print(json.dumps(answers), file=replies, flush=True)


if __name__ == "__main__":
    main()
