"""A model of about 1B weights for each newer kind of layer: its speed, and whether its answers change under load."""

from functools import partial

import transformers

from benchmarks.harness.workloads import PromptSource
from benchmarks.suites.gpu import engines
from benchmarks.suites.gpu.isolation import GpuTurns, run_parallel
from benchmarks.suites.gpu.run import TOY, Run
from benchmarks.suites.kinds.models import MODELS

_CACHE = 6 << 30  # they share the GPU while they start
_TOY_STATES = {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_TOY_STATES |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}


def time_kinds(run: Run) -> None:
    if failed := run_parallel({name: partial(_time, run, name) for name in run.sized(MODELS, ["delta-net"])}):
        raise SystemExit(f"these failed: {', '.join(failed)}")


def _time(run: Run, name: str) -> None:
    toy = {key: size for key, size in TOY.items() if "expert" not in key and "rope" not in key} | _TOY_STATES
    config = transformers.AutoConfig.for_model(**{**MODELS[name].config, **run.sized({}, toy)}, dtype="bfloat16")
    config.save_pretrained(folder := run.scratch / run.part / name)
    run = run.about(name)
    with GpuTurns(run.scratch) as turns:
        ours = engines.start(run, folder, _CACHE, max_model_len=run.sized(8192, None))
        turns.wait_until_alone()
        source = PromptSource(ours.engine.card.vocab_size)
        for what, workload in engines.workloads(run).items():
            ours.run(workload.full.traffic(source))
            traffic = workload.full.traffic(source)
            figures = workload.read(workload.full, traffic, ours.run(traffic))
            run.record(what, tokens_per_second=figures[workload.judged[0]])
        kept_promise = engines.compare_answers(run, ours)
    engines.require_kernels(ours)
    if not kept_promise:
        raise SystemExit(f"with {name}, the worker calls itself reproducible, and is not")
