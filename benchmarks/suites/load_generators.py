"""guidellm over HTTP beside `tokenloom bench` over gRPC, on one server."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.environments import run_tool
from benchmarks.harness.processes import Server, serve
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom_worker.ops.cpu.limits import usable_threads

_FIGURES = {
    "output_tokens_per_second": "output tokens/s",
    "request_p50_ms": "median request, ms",
    "first_token_p50_ms": "median first token, ms",
}


def _bench(server: Server, requests: int, concurrency: int, tokens: int) -> dict[str, float]:
    load = [f"--requests={requests}", f"--concurrency={concurrency}", f"--input-tokens={tokens}"]
    command = [sys.executable, "-m", "tokenloom", "bench", f"--address={server.address}", "--json", *load]
    return dict(json.loads(subprocess.check_output([*command, f"--output-tokens={tokens}"])))


def _guidellm(server: Server, requests: int, concurrency: int, tokens: int) -> dict[str, float]:
    """Its first and last round are left out: it opens connections one by one, so they run under less load."""
    total = requests + 2 * concurrency
    with tempfile.TemporaryDirectory() as name:
        report = Path(name) / "report.json"
        run_tool(
            "guidellm==0.8.1",
            "guidellm",
            "run",
            f"--backend=kind=openai_http,target=http://127.0.0.1:{server.http_port},request_format=/v1/completions",
            f"--profile=kind=concurrent,streams={concurrency}",
            f"--constraint=kind=max_requests,count={total}",
            f"--data=kind=synthetic_text,prompt_tokens={tokens},output_tokens={tokens}",
            f"--output=kind=json,path={report}",
            "--disable-progress",
            folder=report.parent,
        )
        done = json.loads(report.read_text())["benchmarks"][0]["requests"]["successful"]
    if [each["output_tokens"] for each in done] != [tokens] * total:
        raise SystemExit(f"guidellm did not get {total} answers of {tokens} tokens")
    done = sorted(done, key=lambda each: each["request_start_time"])[concurrency:-concurrency]
    seconds = sum(each["request_latency"] for each in done) / concurrency
    return {
        "output_tokens_per_second": requests * tokens / seconds,
        "request_p50_ms": 1000 * statistics.median(each["request_latency"] for each in done),
        "first_token_p50_ms": statistics.median(each["time_to_first_token_ms"] for each in done),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3, help="requests for each of those at once")
    parser.add_argument("--tokens", type=int, default=64, help="in each prompt, and in each answer")
    given = parser.parse_args()
    # guidellm takes much CPU time, so it gets one process, and a core that the worker leaves alone.
    os.environ.setdefault("GUIDELLM__MAX_WORKER_PROCESSES", "1")
    rows = ["| at once | | tokenloom bench | guidellm | ratio |", "|--:|---|--:|--:|--:|"]
    flags = f"--threads={max(1, usable_threads() - 1)}", "--speculate=off"  # the two get different answers to draft
    with serve(given.model, *flags) as server:
        _bench(server, 4, 4, 16)
        for level in given.concurrency:
            ours, theirs = (tool(server, given.rounds * level, level, given.tokens) for tool in (_bench, _guidellm))
            for name, label in _FIGURES.items():
                one, other = ours[name], theirs[name]
                rows.append(f"| {level} | {label} | {one:.1f} | {other:.1f} | {other / one:.2f} |")
    print(*rows, sep="\n")
