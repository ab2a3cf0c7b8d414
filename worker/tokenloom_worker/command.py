"""`tokenloom worker`, `plan`, `doctor` and `quantize`. Every command imports this file, so it imports nothing heavy."""

import importlib.util
import os
import sys
import traceback
from dataclasses import replace

from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import Command
from tokenloom.config.process import ProcessOptions
from tokenloom.config.worker import DoctorOptions, PlanOptions, WorkerOptions
from tokenloom.errors import StartupError, TokenloomError
from tokenloom.imports import heavy_imports
from tokenloom.serving.lifecycle import report_error
from tokenloom.serving.logs import configure_logging
from tokenloom_worker.calibration.options import LoadingOptions, QuantizeOptions
from tokenloom_worker.ops.pinning import pin_worker
from tokenloom_worker.parallel.split import find_split


def _require(*needed: str) -> None:
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise StartupError(f"a worker needs {', '.join(missing)}; install tokenloom with its [worker] extra")


def _work(engine: EngineOptions, process: ProcessOptions, worker: WorkerOptions) -> int:
    split = find_split(engine)
    if worker.numa_node is not None:
        threads = pin_worker(worker.numa_node, worker.colocated, split.local_ranks)
        engine = replace(engine, threads=engine.threads or threads)
    configure_logging(f"rank {split.rank}" if split.rank else "worker", process.log_level, process.log_format)
    if split.rank:
        with heavy_imports():
            from tokenloom_worker.startup.follower import run_rank

        return run_rank(engine, split, worker.colocated)
    with heavy_imports():
        import uvloop

        from tokenloom_worker.server.process import serve

    return uvloop.run(serve(engine, process, worker))


def _run(engine: EngineOptions, process: ProcessOptions, worker: WorkerOptions) -> None:
    _require("torch", "numpy", "safetensors", "huggingface_hub")
    try:
        status = _work(engine, process, worker)
    except TokenloomError as error:
        status = report_error(error)
    except KeyboardInterrupt:
        status = 130
    except Exception:
        traceback.print_exc()
        status = 1
    # Other threads may be inside a download, a kernel or a collective, where they cannot be stopped in good order.
    sys.stderr.flush()
    os._exit(status)


def _doctor(options: DoctorOptions) -> None:
    _require("torch", "numpy")
    with heavy_imports():
        from tokenloom_worker.doctor import examine

    configure_logging("doctor", "info")
    examine(options)


def _plan(engine: EngineOptions, options: PlanOptions) -> None:
    _require("torch", "numpy", "safetensors", "huggingface_hub")
    with heavy_imports():
        from tokenloom_worker.memory.report import report

    configure_logging("plan", "warning")
    report(engine, options)


def _quantize(options: QuantizeOptions, loading: object) -> None:
    _require("torch", "numpy", "safetensors", "huggingface_hub")
    with heavy_imports():
        from tokenloom_worker.calibration.console import run

    configure_logging("quantize", "info")
    run(options, EngineOptions(**vars(loading)))


COMMAND = Command(
    "Run one worker, which holds the model. Clients reach it through a router.",
    (EngineOptions, ProcessOptions, WorkerOptions),
    _run,
    examples=("./my-model", "./my-model --host 0.0.0.0 --worker-token SECRET"),
)
PLAN = Command(
    "Show whether a model fits in memory, without loading its weights.",
    (EngineOptions, PlanOptions),
    _plan,
    examples=("./my-model --device-memory 24GiB --quantize int4",),
)
DOCTOR = Command("Check that this machine's fast kernels compute correctly, and time them.", (DoctorOptions,), _doctor)
QUANTIZE = Command(
    "Write a smaller copy of a model, calibrated on a text of yours.",
    (QuantizeOptions, LoadingOptions),
    _quantize,
    examples=("./my-model ./my-model-w8a8 --text samples.jsonl",),
)
