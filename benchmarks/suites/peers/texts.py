"""Real prompts: three whose answers copy from them, and three whose answers have nothing to copy."""

import json
from pathlib import Path

import tokenizers

from benchmarks.harness.files import ROOT

_CODE = '''def merge_intervals(intervals):
    """Return the union of the intervals, sorted and without overlaps."""
    result = []
    for start, end in sorted(intervals):
        if start > end:
            raise ValueError(f"the interval from {start} to {end} is reversed")
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        else:
            result.append((start, end))
    return result


def covered_length(intervals):
    """Return the length that at least one interval covers."""
    total = 0
    for start, end in merge_intervals(intervals):
        total += end - start
    return total
'''
# SmolLM2's template, as text, so that every engine gets the same ids.
_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def real_prompts(folder: Path) -> list[list[int]]:
    licence = " ".join((ROOT / "LICENSE").read_text().split())
    passage = licence[licence.index("3. Grant of Patent License") : licence.index("4. Redistribution")].strip()
    config = json.dumps(json.loads((ROOT / "benchmarks/llama-3.1-8b/config.json").read_text()), indent=2)
    tasks = (
        f"```python\n{_CODE}```\n\nRewrite this code with the variable `total` renamed to `length`.",
        f"{passage}\n\nRepeat the text above word for word.",
        f"```json\n{config}\n```\n\nExtract this JSON again, without its `torch_dtype` field.",
        "Explain why the sky is blue and sunsets are red.",
        "Write a short story about a lighthouse keeper who finds a letter.",
        "What should I consider before moving to another country?",
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [tokenizer.encode(_CHAT.format(task)).ids for task in tasks]
