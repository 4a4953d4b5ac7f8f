import subprocess
import sys

import pytest

from tests.test_real_models import LARGER, SMALL

pytestmark = [pytest.mark.full, pytest.mark.download]


def test_we_are_as_close_to_float32_as_llama_cpp_is():
    from benchmarks.accuracy import compare

    for ours, peer in compare(SMALL, ["q8", "q4"], threads=2, positions=2048).values():
        assert 0 < ours <= 1.1 * peer


def test_the_race_runs_every_mode(tmp_path):
    options = ["--model", LARGER, "--weights", "q8", "--count", "1", "--max-tokens", "6"]
    command = [sys.executable, "-m", "benchmarks.race", *options, "--output", tmp_path / "race"]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert table.count(" of 1") == 8
    assert (tmp_path / "race.svg").exists()
