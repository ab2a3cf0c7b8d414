"""lm-eval's scores through the OpenAI routes beside those of its transformers back end.

Both run in float32. It fails if a metric or a generated text differs, or a log-likelihood by more than rounding.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness.environments import run_tool
from benchmarks.harness.processes import serve
from tokenloom.config.model import DEFAULT_MODEL

_ROUNDING = 1e-3
_CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Iceland": "Reykjavík",
    "Canada": "Ottawa",
    "Australia": "Canberra",
    "Brazil": "Brasília",
    "Egypt": "Cairo",
    "Norway": "Oslo",
    "Mongolia": "Ulaanbaatar",
    "Togo": "Lomé",
    "Bhutan": "Thimphu",
    "Moldova": "Chișinău",
    "Chad": "N'Djamena",
    "Nepal": "Kathmandu",
    "Ghana": "Accra",
    "Laos": "Vientiane",
    "Malta": "Valletta",
    "Palau": "Ngerulmud",
}
_QUESTION = {"doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:", "doc_to_target": "{{capital}}"}
_TASKS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "choose": (
        ["acc", "acc_norm"],
        {**_QUESTION, "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    ),
    "continue": (
        ["acc", "perplexity"],
        {
            "output_type": "loglikelihood",
            "doc_to_text": "The capital of {{country}} is",
            "doc_to_target": " {{capital}}",
        },
    ),
    "generate": (
        ["exact_match"],
        {
            "output_type": "generate_until",
            "doc_to_text": "France: Paris\nItaly: Rome\n{{country}}:",
            "doc_to_target": " {{capital}}",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
        },
    ),
    "read": (
        ["bits_per_byte"],
        {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{capital}} lies in {{country}}.",
        },
    ),
}


def _write_tasks(folder: Path) -> None:
    cities = list(_CAPITALS.values())
    with (folder / "capitals.jsonl").open("w") as data:
        for index, (country, capital) in enumerate(_CAPITALS.items()):
            choices = sorted(cities[index - back] for back in range(4))
            item = {"country": country, "capital": capital, "choices": choices, "label": choices.index(capital)}
            print(json.dumps(item), file=data)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data.name}}, "test_split": "test"}
    for name, (metrics, task) in _TASKS.items():
        described = {"task": name, **source, **task, "metric_list": [{"metric": metric} for metric in metrics]}
        (folder / f"{name}.yaml").write_text(json.dumps(described))


def _evaluate(folder: Path, back_end: str, settings: str) -> tuple[dict[str, float], list[Any]]:
    """The metrics, and every answer: a text, a log-likelihood, or whether a continuation is the greedy one."""
    out = folder / back_end
    flags = [f"--include_path={folder}", f"--tasks={','.join(_TASKS)}", "--device=cpu", "--batch_size=20"]
    flags += (f"--model={back_end}", f"--model_args={settings}", f"--output_path={out}", "--log_samples")
    run_tool("lm-eval[api]==0.4.13", "lm_eval", *flags, folder=folder)
    results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]
    metrics = {f"{name} {metric}": results[name][f"{metric},none"] for name in _TASKS for metric in _TASKS[name][0]}
    answers: list[Any] = []
    for name in _TASKS:
        lines = next(out.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines()
        logged = _flat([json.loads(line)["resps"] for line in lines])  # all as strings
        answers += [each if name == "generate" or each in ("True", "False") else float(each) for each in logged]
    return metrics, answers


def _flat(value: Any) -> list[Any]:
    return [item for each in value for item in _flat(each)] if isinstance(value, list) else [str(value)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as name:
        _write_tasks(folder := Path(name))
        with serve(model, "--dtype=float32") as server:
            url = f"http://127.0.0.1:{server.http_port}/v1/completions"
            ours, our_answers = _evaluate(folder, "local-completions", f"model={model},base_url={url}")
        theirs, their_answers = _evaluate(folder, "hf", f"pretrained={model},dtype=float32")
    print("| task and metric | tokenloom | transformers |\n|---|--:|--:|")
    print(*(f"| {name} | {ours[name]:.4f} | {theirs[name]:.4f} |" for name in ours), sep="\n")
    pairs = list(zip(our_answers, their_answers, strict=True))
    gaps = [abs(one - other) for one, other in pairs if isinstance(one, float) and isinstance(other, float)]
    unequal = [(one, other) for one, other in pairs if str in (type(one), type(other)) and one != other]
    print(f"\n{len(gaps)} log-likelihoods differ by at most {max(gaps):.1e}")
    print(f"{len(unequal)} of {len(pairs) - len(gaps)} texts and greedy flags differ", *unequal)
    if (
        unequal
        or max(gaps) > _ROUNDING
        or any(abs(ours[name] - theirs[name]) > _ROUNDING * theirs[name] for name in ours)
    ):
        raise SystemExit("the two back ends disagree")
