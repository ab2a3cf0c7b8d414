"""What each part of a stage is given: its device, its models, and where its results go."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

SHAPES = Path(__file__).parents[2]
LLAMA, QWEN_MOE = "llama-3.1-8b", "qwen3-30b-a3b"
TOY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rope_scaling": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    out: Path
    scratch: Path
    rehearsal: bool  # on the CPU, at toy sizes
    stage: int
    part: str = ""
    subject: str = ""  # of its results, if the part has several

    @property
    def device(self) -> str:
        return self.sized("cuda", "cpu")

    @property
    def log(self) -> Path:
        return self.out / "log.txt"

    @property
    def results(self) -> Path:
        return self.out / "results.jsonl"

    def about(self, subject: str) -> "Run":
        return replace(self, subject=subject)

    def sized(self, real: T, toy: T) -> T:
        return toy if self.rehearsal else real

    def config(self, shape: str, **changes: object) -> dict[str, Any]:
        config = json.loads((SHAPES / shape / "config.json").read_text()) | changes
        return {key: self.sized(value, TOY.get(key, value)) for key, value in config.items()}

    def model(self, shape: str, **changes: object) -> Path:
        """A folder with a config.json, for `--load-format dummy`."""
        (folder := self.scratch / self.part / shape).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config(shape, **changes)))
        return folder

    def record(self, what: str, **figures: object) -> None:
        """Adds a line to the results at once. Several processes may."""
        rounded = {name: float(f"{each:.5g}") if isinstance(each, float) else each for name, each in figures.items()}
        what = f"{self.subject}, {what}" if self.subject else what
        with self.results.open("a") as file:
            file.write(json.dumps({"stage": self.stage, "part": self.part, "what": what, **rounded}) + "\n")

    def recorded(self) -> list[dict[str, Any]]:
        """Oldest first."""
        return [json.loads(line) for line in self.results.read_text().splitlines()] if self.results.exists() else []
