"""Where a process stands among a worker's ranks. It imports no torch."""

import os
from dataclasses import dataclass

from tokenloom.config.device import ParallelOptions
from tokenloom.errors import StartupError


@dataclass(frozen=True)
class Split:
    """The ranks of one stage are consecutive, so that they tend to share a machine."""

    shards: int = 1  # ranks in each stage, which divide its tensors
    stages: int = 1
    rank: int = 0
    local_rank: int = 0  # among those on this machine
    local_ranks: int = 1
    launched: bool = False  # someone else has started the other ranks

    @property
    def ranks(self) -> int:
        return self.shards * self.stages

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    @property
    def stage(self) -> int:
        return self.rank // self.shards

    def members(self, stage: int) -> range:
        return range(stage * self.shards, (stage + 1) * self.shards)


def find_split(options: ParallelOptions) -> Split:
    """From the options and torchrun's variables."""
    shards, stages, given = options.tensor_parallel_size, options.pipeline_parallel_size, os.environ
    ranks = shards * stages
    # Other tools leave WORLD_SIZE and RANK in the environment of processes that are none of theirs.
    if not all(given.get(name, "").isdecimal() for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")):
        return Split(shards, stages, local_ranks=ranks)
    if int(given["WORLD_SIZE"]) != ranks:
        raise StartupError(
            f"torchrun has started {given['WORLD_SIZE']} ranks (WORLD_SIZE), but --tensor-parallel-size {shards} "
            f"times --pipeline-parallel-size {stages} is {ranks}"
        )
    return Split(shards, stages, int(given["RANK"]), int(given["LOCAL_RANK"]), int(given["LOCAL_WORLD_SIZE"]), True)
