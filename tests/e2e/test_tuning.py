"""`shardrec tune` on Ray Tune."""

import os
import re
import signal
import subprocess

import pytest

from recommender.config.loader import read_job
from tests.support import shop
from tests.support.processes import SHARDREC, command, environment, processes_of, wait_for

POOR = shop.but(
    shop.CLICKS,
    features={"wait": "number"},
    model={"dim": 4},
    train={"epochs": 1, "lr": 1e-4, "dense_lr": 1e-6},
)


def test_after_ctrl_c_it_goes_on_and_prints_a_job_that_is_as_good_as_the_defaults(home, tmp_path):
    arguments = ["tune", home.job_file(POOR), "--trials=4"]
    with subprocess.Popen(
        [SHARDREC, *arguments],
        env=environment(home),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as first:
        assert "Preparing" in first.stderr.readline()
        assert "another process" in command(home, *arguments, status=2).stderr
        ended = next(line for line in first.stderr if line.startswith("Trial "))
        os.killpg(first.pid, signal.SIGINT)
        last_words = first.stderr.read()
    assert first.returncode == 1 and "The same command goes on" in last_words
    assert "Traceback" not in last_words
    wait_for(lambda: not processes_of(home), 30)

    done = command(home, *arguments)
    assert (
        "Going on with" in done.stderr and "Preparing" not in done.stderr and ended in done.stderr
    )
    assert len(re.findall(r"^Trial \d of 4", done.stderr, re.MULTILINE)) == 4
    gain, error = map(float, re.search(r"as it was: (\S+), .* of (\S+)\.", done.stdout).groups())
    assert gain > 0.3 and 0 < error < 0.03
    assert not list(home.path.glob("tuning/*")) and not home.registry.names()

    (tmp_path / "best.yaml").write_text(done.stdout)
    best = read_job(tmp_path / "best.yaml")
    assert best.data == read_job(home.data / arguments[1]).data
    reported = float(re.search(r"validation auc (\S+)\.", done.stdout).group(1))
    assert home.train(best.stored()).main_value("fp32", "valid") == pytest.approx(
        reported, abs=2e-3
    )
