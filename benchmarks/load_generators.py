"""guidellm over HTTP beside `tokenloom bench` over gRPC, on one server: python -m benchmarks.load_generators"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import tokenloom_server
from benchmarks.outside_tools import run_tool
from tokenloom.options import DEFAULT_MODEL

_FIGURES = {
    "output_tokens_per_second": "output tokens/s",
    "request_p50_ms": "median request, ms",
    "first_token_p50_ms": "median first token, ms",
}


def _bench(server: tokenloom_server.Server, requests: int, concurrency: int, tokens: int) -> dict[str, float]:
    load = [f"--requests={requests}", f"--concurrency={concurrency}", f"--input-tokens={tokens}"]
    command = [sys.executable, "-m", "tokenloom", "bench", f"--address={server.address}", "--json", *load]
    return dict(json.loads(subprocess.check_output([*command, f"--output-tokens={tokens}"])))


def _guidellm(server: tokenloom_server.Server, requests: int, concurrency: int, tokens: int) -> dict[str, float]:
    """From its record of each request, so that both tools divide by the same span of time."""
    with tempfile.TemporaryDirectory() as name:
        report = Path(name) / "report.json"
        run_tool(
            "guidellm==0.8.1",
            "guidellm",
            "run",
            f"--backend=kind=openai_http,target=http://127.0.0.1:{server.http_port},request_format=/v1/completions",
            f"--profile=kind=concurrent,streams={concurrency}",
            f"--constraint=kind=max_requests,count={requests}",
            f"--data=kind=synthetic_text,prompt_tokens={tokens},output_tokens={tokens}",
            f"--output=kind=json,path={report}",
            "--disable-progress",
            folder=report.parent,
        )
        done = json.loads(report.read_text())["benchmarks"][0]["requests"]["successful"]
    if [each["output_tokens"] for each in done] != [tokens] * requests:
        raise SystemExit(f"guidellm did not get {requests} answers of {tokens} tokens")
    seconds = max(each["request_end_time"] for each in done) - min(each["request_start_time"] for each in done)
    return {
        "output_tokens_per_second": requests * tokens / seconds,
        "request_p50_ms": 1000 * statistics.median(each["request_latency"] for each in done),
        "first_token_p50_ms": statistics.median(each["time_to_first_token_ms"] for each in done),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load_generators", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="in each prompt, and in each answer")
    given = parser.parse_args()
    with tokenloom_server.serve(given.model) as server:
        _bench(server, 4, 4, 16)
        ours, theirs = (tool(server, given.requests, given.concurrency, given.tokens) for tool in (_bench, _guidellm))
    print("| | tokenloom bench | guidellm | ratio |\n|---|--:|--:|--:|")
    for name, label in _FIGURES.items():
        print(f"| {label} | {ours[name]:.1f} | {theirs[name]:.1f} | {theirs[name] / ours[name]:.2f} |")


if __name__ == "__main__":
    main()
