"""Fingerprints are those of the release, whatever has been renamed since."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.engines import engine_for
from tokenloom.identity import digest, spell, spelled
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import describe

STORED = Path(__file__).parents[2] / "stored"
RELEASED = json.loads((STORED / "fingerprints-1.json").read_text())


@pytest.mark.parametrize("case", RELEASED["models"], ids=lambda case: f"{case['folder']} {case['options']}")
def test_a_model_has_the_fingerprint_that_the_release_gave_it(monkeypatch, case):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "reference")
    engine = engine_for(STORED / case["folder"], weight_cache=False, **case["options"])
    assert engine.card.fingerprint == case["fingerprint"]


@pytest.mark.parametrize("name", RELEASED["specs"])
def test_a_familys_arithmetic_is_spelled_as_the_release_spelled_it(name):
    case = RELEASED["specs"][name]
    assert digest(describe(Config(case["config"]))[0]) == case["digest"]


def test_a_spelling_outlives_renames_and_new_fields():
    @spelled("Old(steps={scales})", optional={"cap": "limit"}, omitted=["note"])
    @dataclass
    class New:
        scales: tuple
        limit: float | None = None
        note: str = ""

    assert spell([New((1,), note="unused"), {"a": New((), 2.0)}]) == "[Old(steps=(1,)), {'a': Old(steps=()) cap=2.0}]"


def test_a_field_or_a_record_cannot_be_forgotten():
    @dataclass
    class Record:
        old: int
        new: int

    with pytest.raises(TypeError, match="differ in new"):
        spelled("Record(old={old})")(Record)
    with pytest.raises(TypeError, match="needs @spelled"):
        spell([Record(1, 2)])
