import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import edit_json
from tests.support.engines import engine_for, run
from tests.support.vision import ask, edit_preprocessor, image_request, picture
from tokenloom.errors import StartupError

IMPORTS = """
from dataclasses import replace
from tokenloom_worker.inputs.contracts import ImageInput, TextInput, extreme_images
from tokenloom_worker.inputs.families.idefics3 import Idefics3Images
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with an entry point on the path."""

    def install(family, source, name="plug"):
        folder = tmp_path / name
        (info := folder / f"{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[tokenloom.inputs]\n{family} = {name}:register\n")
        (folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        sys.modules.pop(name, None)

    return install


def registering(family, arguments):
    return f"{IMPORTS}\ndef register(registry):\n    registry.register({family!r}, {arguments})"


def test_the_plug_in_of_the_docs_replaces_a_familys_images(idefics, install):
    page = (Path(__file__).parents[3] / "docs/guides/images.md").read_text()
    grey = picture(mode="L")

    def answers():
        engine = engine_for(idefics.folder)
        return [run(engine, image_request(engine, ask(data), seed=0)) for data in (picture(), grey)]

    in_colour, expected = answers()
    install("idefics3", re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1])
    assert answers() == [expected, expected] != [in_colour, expected]


def test_a_plug_in_can_replace_the_default_for_text(tiny, install):
    entry = "TextInput(lambda *given: replace(TextInput().processor(*given), chat_template='mine'))"
    install("llama", registering("llama", entry))
    assert engine_for(tiny).card.chat_template == "mine"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (
            "ImageInput(Idefics3Images, extreme_images)",
            "image input of idefics3 is registered twice, by tokenloom and by plug",
        ),
        ("ImageInput(Idefics3Images, lambda *_: [(64, 64)]), replace=True", "has 4096 pixels, but .* 16777216"),
        ("ImageInput(Idefics3Images, lambda *_: [(16384, 1024)]), replace=True", "has 4 tiles, but .* 10"),
        ("TextInput(dummy=lambda context: [0] * (context - 1))", "has 8191 tokens, but .* 8192"),
        ("print", r"plug:register\) failed: TypeError"),
    ],
)
def test_a_second_registration_or_a_small_dummy_stops_the_start(idefics, tiny, install, arguments, complaint):
    install("idefics3", registering("idefics3", arguments))
    with pytest.raises(StartupError, match=complaint):
        engine_for(idefics.folder, max_image_pixels=1 << 24)
    assert engine_for(tiny).card.image_rule is None


def test_two_plug_ins_cannot_both_replace_an_input(idefics, install):
    for name in ("one", "two"):
        install("idefics3", registering("idefics3", "ImageInput(Idefics3Images, extreme_images), replace=True"), name)
    with pytest.raises(StartupError, match="twice, by two:register and by one:register"):
        engine_for(idefics.folder)


def test_a_rule_that_its_tower_does_not_fill_stops_the_start(idefics, install):
    wrong = "class Wrong(Idefics3Images):\n  def __init__(self, *given):\n    super().__init__(*given)\n"
    wrong += "    self.rule = replace(self.rule, tile_tokens=8)"
    install("idefics3", registering("idefics3", "ImageInput(Wrong, extreme_images), replace=True") + "\n" + wrong)
    with pytest.raises(StartupError, match=r"\[1, 9, 64\], not \[1, 8, 64\]"):
        engine_for(idefics.folder)


@pytest.mark.parametrize(
    ("config", "settings", "complaint"),
    [
        ({"scale_factor": 4}, {}, "scale_factor in config.json is 4"),
        ({"image_token_id": 300}, {}, "image token's id is 300"),
        ({"text_config": {"model_type": "gemma"}}, {}, "model_type in text_config of config.json is 'gemma'"),
        ({}, {"do_resize": False}, "do_resize in processor_config.json"),
        ({}, {"image_std": [1]}, "a list of 3 numbers"),
    ],
)
def test_settings_that_cannot_be_served_are_named(idefics, tmp_path, config, settings, complaint):
    folder = shutil.copytree(idefics.folder, tmp_path / "model")
    edit_json(folder / "config.json", **config)
    edit_preprocessor(folder, **settings)
    with pytest.raises(StartupError, match=complaint):
        engine_for(folder)


def test_a_text_model_imports_neither_pillow_nor_transformers(tiny):
    script = f"""
import sys
import tokenloom_router.server
assert not {{"PIL", "numpy", "torch"}} & sys.modules.keys()
from tokenloom.config.engine import EngineOptions
from tokenloom_worker.startup.engine import start_engine
start_engine(EngineOptions({str(tiny)!r}, device="cpu", kv_cache_memory=1 << 20))
assert not {{"PIL", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
