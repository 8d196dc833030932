import json
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("ranks", "calls"), [(2, 3000), (4, 1500), pytest.param(3, 1_000_000, marks=pytest.mark.slow)])
def test_random_calls_and_mistakes(command, ranks, calls):
    script = Path(__file__).with_name("stress.py")
    words = "-m", "mpicoll", "run", "-n", ranks, script, "--calls", calls, "--seed", ranks
    finished = command(sys.executable, *words, timeout=120 + calls / 200)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    assert (report["calls"], report["wrong"], report["uncaught mistakes"]) == (calls, 0, 0)
    assert report["mistakes"] > calls / 200
