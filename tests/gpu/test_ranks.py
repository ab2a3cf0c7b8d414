"""The CUDA back end on two ranks: NCCL where there are two GPUs, and gloo where there is none."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize(
    "split", [("2", "1"), pytest.param(("1", "2"), marks=pytest.mark.slow)], ids=["tensor", "pipeline"]
)
def test_two_ranks_with_graphs_match_transformers(tiny, split):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    command, loopback = [*torchrun, "-m", "tests.support.gpu_rank", tiny, *split], {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | loopback, check=True, timeout=500)
