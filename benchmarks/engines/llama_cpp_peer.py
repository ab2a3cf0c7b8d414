"""llama.cpp: `llama-batched-bench` where it can run a workload, as it pays for no server, and else `llama-server`."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

from benchmarks.engines.batched_bench import BatchedBench
from benchmarks.engines.llama_cpp_build import VERSION, LlamaCpp, build_for
from benchmarks.harness.files import run
from benchmarks.harness.interface import Answer, Demands, Setup, Subject, Timetable, Traffic
from benchmarks.harness.processes import Process
from tokenloom.cli.serve import free_ports

_LOOKUPS = {
    "prompt lookup": ["--spec-type", "ngram-simple"],
    "short prompt lookup": [
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        "3",
        "--spec-ngram-simple-size-m",
        "8",
    ],
}


def setups(subject: Subject, demands: Demands) -> list[Setup]:
    build = build_for(subject)
    return [setup for kind in build.kinds(subject.format) for setup in setups_of(build, kind, subject.threads, demands)]


def setups_of(build: LlamaCpp, kind: str, threads: int, demands: Demands) -> list[Setup]:
    found = []
    model, nbytes = ("-m", build.weights(kind), "-t", threads, "-tb", threads), build.nbytes(kind)
    for flash in ("on", "off"):
        flags, name = (*model, "-fa", flash), f"{kind}, flash attention {flash}"
        setup = partial(Setup, "llama.cpp", f"of llama-cpp-python {VERSION}")
        if demands.rectangular:
            bench = partial(BatchedBench, partial(_measure, (build.program("llama-batched-bench"), *flags)), nbytes)
            found.append(setup(name, bench, warms_itself=True))
            continue
        slots = ("-np", demands.in_flight, "-c", demands.in_flight * (demands.context + 64), "--no-kv-unified")
        server = (
            build.program("llama-server"),
            *flags,
            *slots,
            *(() if demands.shares_prefixes else ("-cram", 0)),
            *(("-b", demands.step_tokens) if demands.step_tokens else ()),
        )
        name += f", server with {demands.in_flight} slot{'s' * (demands.in_flight > 1)}{demands.step_note}"
        for lookup, more in {"": (), **(_LOOKUPS if demands.copies else {})}.items():
            start = partial(_serve, (*server, *more), nbytes, demands.shares_prefixes)
            found.append(setup(f"{name}, {lookup}".removesuffix(", "), start))
    return found


def _measure(command: Sequence[object], requests: int, prompt: int, length: int) -> tuple[float, float]:
    shape = ("-npp", prompt, "-ntg", length - 1, "-npl", requests)  # the prompt's own pass yields the first token
    output = run(*command, *shape, "-c", requests * (prompt + length + 16), "--output-format", "jsonl")
    if not output.strip():
        raise RuntimeError("llama-batched-bench skipped the workload")
    # With no decoding the tool prints a speed of `nan`, which is not JSON.
    times = json.loads(output.replace("-nan", "NaN").replace("nan", "NaN"))
    return times["t_pp"], times["t"]


@dataclass
class _Server:
    port: int
    weight_bytes: float
    caches: bool

    def run(self, traffic: Traffic) -> list[Answer]:
        timetable, sent, running = Timetable(traffic), [], set[Future[Answer]]()
        with ThreadPoolExecutor(traffic.in_flight) as pool:
            while not timetable.is_over:
                for index, _ in timetable.due(len(running)):
                    sent.append(pool.submit(self._ask, traffic.prompts[index], traffic.lengths[index]))
                    running.add(sent[-1])
                _, running = wait(running, timetable.seconds_to_next(), FIRST_COMPLETED)
            return [each.result() for each in sent]

    def ready(self) -> bool:
        with contextlib.suppress(OSError), self._connect() as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def _connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port))

    def _ask(self, prompt: Sequence[int], length: int) -> Answer:
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "ignore_eos": True}
        request = {"prompt": prompt, "n_predict": length, "stream": True, "cache_prompt": self.caches, **greedy}
        answer = Answer(time.perf_counter())
        with self._connect() as connection:
            connection.request("POST", "/completion", json.dumps(request))
            if (response := connection.getresponse()).status != 200:
                raise RuntimeError(f"llama-server answered {response.read().decode()}")
            for event in (json.loads(line[5:]) for line in response if line.startswith(b"data:")):
                if "error" in event:
                    raise RuntimeError(f"llama-server answered {event}")
                answer.note(event["tokens_predicted"] - len(answer.tokens))
                if event["stop"]:
                    answer.cached = event["timings"]["cache_n"]
        return answer


@contextlib.contextmanager
def _serve(command: Sequence[object], weight_bytes: float, caches: bool) -> Iterator[_Server]:
    server = _Server(free_ports(1)[0], weight_bytes, caches)
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(server.port), "--no-webui", "--log-disable"]
    with Process(arguments) as process:
        while not server.ready():
            process.require_running()
            time.sleep(0.05)
        yield server
