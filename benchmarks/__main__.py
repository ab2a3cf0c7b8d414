"""Runs one of tokenloom's benchmarks. Each has its own --help."""

import argparse
import importlib
import sys

# Only the one that runs is imported, since each needs other libraries.
COMMANDS = {
    "peers": ("suites.peers.command", "speed and quality beside other engines, on a CPU"),
    "kinds": ("suites.kinds.command", "each kind of layer beside llama.cpp, on random weights"),
    "gpu": ("suites.gpu.command", "checks and times a GPU in three stages"),
    "gpu-speed": ("suites.gpu.speed", "the engine beside transformers and the GPU's ceilings"),
    "gpu-host": ("suites.gpu.host", "the host's time for a GPU step, with launches stubbed"),
    "fleet": ("fleet.command", "faults, routing, overload and the router's own cost"),
    "agents": ("suites.agents", "cache hits and first-token time of tool loops, beside plain LRU"),
    "embeddings": ("suites.embeddings.command", "embedding models beside sentence-transformers, ONNX and OpenVINO"),
    "adapters": ("suites.adapters", "a LoRA for each request, beside the base model and peft"),
    "structured": ("suites.structured", "answers under JSON schemas, beside free ones"),
    "protocols": ("suites.protocols", "streams over HTTP, beside those over gRPC"),
    "step": ("suites.step", "where the time of a CPU step goes, op by op"),
    "loading": ("suites.loading", "the time and peak memory of a start"),
    "memory": ("suites.memory", "a worker's planned peak, beside its measured one"),
    "slots": ("suites.slots", "the share of allocated KV slots that hold no token"),
    "quality": ("suites.quality", "perplexity and KL of every quantized mode"),
    "evaluation": ("suites.evaluation", "lm-eval's scores, beside those of transformers"),
    "load-generators": ("suites.load_generators", "guidellm's figures, beside those of `tokenloom bench`"),
    "limits": ("suites.limits", "the router's cost at and past its limits"),
    "soak": ("suites.soak", "mixed traffic and worker kills, watched for leaks"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    sys.argv[:2] = [f"{parser.prog} {name}"]
    importlib.import_module(f"benchmarks.{COMMANDS[name][0]}").main()


if __name__ == "__main__":
    main()
