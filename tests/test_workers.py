"""The local executor, on stages that the tests write."""

import pytest

from buildtc.cache.store import Store
from buildtc.engine.actions import Action, Stage
from buildtc.engine.workers import Workers

# The value of an action is its process, and whether the file that it awaits has appeared.
STAGE = """
import os, pathlib, time

def warm_up():
    pathlib.Path(f"{__name__}.ready").touch()

def run(params, inputs):
    deadline = time.monotonic() + params["seconds"]
    while not os.path.exists(params["awaits"]) and time.monotonic() < deadline:
        time.sleep(0.005)
    return [os.getpid(), os.path.exists(params["awaits"])], {}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts workers that expect three stages, of which the second is broken. Gives a way to run one action."""
    monkeypatch.chdir(tmp_path)
    stages, started = {}, []
    for name, source in {"first": STAGE, "broken": "raise RuntimeError('no good')", "last": STAGE}.items():
        (tmp_path / f"{name}_stage.py").write_text(source)
        stages[name] = Stage(name, f"{name}_stage", analysis=name == "first")
    monkeypatch.syspath_prepend(tmp_path)

    def start(limit):
        started.append(workers := Workers(Store(str(tmp_path / "cache")), limit, list(stages.values())))

        def run(name, seconds=0):
            params = {"awaits": "last_stage.ready", "seconds": seconds}
            workers.submit(name, Action(stages[name], params, place="here", title=name), {})
            while not (finished := workers.wait()):
                pass
            return finished[0].outcome

        return run

    yield start
    for workers in started:
        workers.close()


def test_a_spare_worker_gets_ready_for_later_stages_and_then_runs_them(start):
    run = start(limit=2)
    first, was_ready = run("first", seconds=30)["value"]
    assert was_ready
    assert run("last")["value"][0] != first
    assert "no good" in str(run("broken"))


def test_there_is_no_spare_worker_beyond_the_limit(start):
    run = start(limit=1)
    first, was_ready = run("first", seconds=0.1)["value"]
    assert not was_ready
    assert run("last")["value"][0] == first
