"""What an idle router adds to the first token: a stand-in worker asked through it, and asked directly."""

import asyncio
import contextlib
import itertools
import os
import statistics
import time

import grpc

from benchmarks.fleet.stand_in import VOCAB_SIZE, stand_ins
from benchmarks.harness.processes import Node, split_cores
from tokenloom.load import random_prompts
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom.v1.inference_pb2_grpc import InferenceStub
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom.worker.v1.worker_pb2_grpc import WorkerStub

_TARGET = 0.002
_DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
_SENTENCE = "A router turns this sentence into tokens before any worker sees it. "  # 14 of them


async def report(requests: int = 500) -> bool:
    router_core, others = split_cores()
    os.sched_setaffinity(0, others)
    async with contextlib.AsyncExitStack() as held:
        workers = await held.enter_async_context(stand_ins(4, 0.05, others))
        router = held.enter_context(Node("router", "--worker", *workers, cores=router_core))
        await router.ready(workers=len(workers))
        stub = InferenceStub(await held.enter_async_context(grpc.aio.insecure_channel(router.address, _DIRECT)))
        session = WorkerStub(await held.enter_async_context(grpc.aio.insecure_channel(workers[0], _DIRECT))).Session()
        await session.read()
        keys = itertools.count()

        async def direct(prompt: list[int]) -> float:
            submit = pb.Submit(
                key=next(keys), prompt=prompt, sampling=pb.Sampling(max_tokens=1), choices=[pb.Progress()]
            )
            commands, start = pb.Commands(submit=[submit]), time.perf_counter()
            await session.write(commands)
            await session.read()
            return time.perf_counter() - start

        async def routed(request: GenerateRequest) -> float:
            start = time.perf_counter()
            call = stub.StreamGenerate(request)
            await call.read()
            seconds = time.perf_counter() - start
            await call.read()
            return seconds

        print("| prompt | direct, ms | routed, ms | added | routed p99 |", "|---|--:|--:|--:|--:|", sep="\n")
        added = []
        for length, as_text in ((128, False), (128, True), (1024, False)):
            without, through = [], []
            for index, prompt in enumerate(random_prompts(requests, length, VOCAB_SIZE)):
                request = GenerateRequest(prompt_token_ids=prompt, max_tokens=1)
                if as_text:
                    request = GenerateRequest(prompt=f"{index} {_SENTENCE * (length // 14)}", max_tokens=1)
                await asyncio.sleep(0.005)  # so that each finds every process asleep
                without.append(await direct(prompt))
                await asyncio.sleep(0.005)
                through.append(await routed(request))
            base, median = statistics.median(without), statistics.median(through)
            added.append(median - base)
            times = (base, median, added[-1], statistics.quantiles(through, n=100)[98])
            name = f"{length:,} tokens as {'text' if as_text else 'ids'}"
            print(f"| {name} | {' | '.join(f'{each * 1000:.2f}' for each in times)} |")
    return max(added) < _TARGET
