"""The command, and what it leaves in OUT."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.calibrating import calibrate, prose
from tests.support.engines import engine_for
from tokenloom.errors import StartupError


def command(*arguments):
    return [sys.executable, "-m", "tokenloom", "quantize", "--device=cpu", *map(str, arguments)]


def test_the_command_shows_progress_then_size_and_quality(tiny, tmp_path):
    (text := tmp_path / "a.txt").write_text(prose(300), encoding="utf-8")
    flags = ["--text", text, "--kv-scales=int8", "--chat-template=alpaca"]
    done = subprocess.run(command(tiny, tmp_path / "a/b", *flags), capture_output=True, text=True, check=True)
    assert re.search(r"only \d+ of the 36864 tokens(.|\n)*calibrating: 2 of 2(.|\n)*measuring: 2 of 2", done.stderr)
    assert re.search(r"weights +[\d.]+ KiB +[\d.]+ KiB +-\d+%\s+perplexity +[\d.]+ +[\d.]+ +[+-]", done.stdout)
    assert done.stdout.endswith(f"tokenloom serve {tmp_path}/a/b --kv-cache-dtype=int8 --chat-template=alpaca\n")
    assert (tmp_path / "a/b/config.json").exists()


def test_a_template_that_was_given_goes_with_the_result(tiny, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }} →", encoding="utf-8")
    calibrate(tiny, tmp_path / "out", loading={"device": "cpu", "chat_template": str(template)})
    assert engine_for(tmp_path / "out").card.chat_template == "{{ messages[0].content }} →"


def test_a_terminated_run_leaves_nothing(tiny, tmp_path):
    (text := tmp_path / "a.txt").write_text(prose(100_000), encoding="utf-8")
    arguments = command(tiny, tmp_path / "out", "--text", text, "--calibration-tokens=400000")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert any("calibrating" in line for line in process.stderr)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not (tmp_path / "out").exists()


def test_out_holds_no_checkpoint_until_the_result_has_been_measured(tiny, tmp_path):
    (out := tmp_path / "out").mkdir()

    def progress(doing, done, total):
        assert os.listdir(out) == ["unfinished"]
        if (doing, done) == ("measuring", total):
            with pytest.raises(StartupError, match="another run is writing"):
                calibrate(tiny, out)
            raise OSError(28, "No space left on device")

    with pytest.raises(StartupError, match=r"cannot write .*No space left"):
        calibrate(tiny, out, progress)
    assert os.listdir(out) == []


def test_nothing_that_exists_is_overwritten(tiny, tmp_path):
    before = {path: path.read_bytes() for path in tiny.iterdir()}
    (text := tmp_path / "a.txt").write_text(prose(300), encoding="utf-8")
    (tmp_path / "link").symlink_to(tiny)
    for out, error in ((tiny, "already holds"), (tmp_path / "link", "already holds"), (text, "not a folder")):
        with pytest.raises(StartupError, match=error):
            calibrate(tiny, out, text=text)
    assert {path: path.read_bytes() for path in tiny.iterdir()} == before
