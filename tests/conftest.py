import os
import shutil

import pytest
from support.projects import Project

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty workspace with a cache of its own, as the current folder. Its path has a space and an accent."""
    created = Project(tmp_path / "my wörkspace", tmp_path / "cache")
    monkeypatch.chdir(created.root)
    monkeypatch.setenv("BUILDTC_CACHE", str(created.cache))
    return created


@pytest.fixture
def warm_project(project, shared_cache, monkeypatch):
    """A workspace on a cache that other tests use too, for tests that are not about caching."""
    project.cache = shared_cache
    monkeypatch.setenv("BUILDTC_CACHE", str(shared_cache))
    return project


@pytest.fixture
def tool():
    """Finds an optional program. Without it a test is skipped, except in CI, which must install it."""

    def find(name):
        if path := shutil.which(name):
            return path
        return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find


@pytest.fixture
def reports(monkeypatch, capfd):
    """What Oclgrind has reported since the last call. It prints its reports, and still succeeds."""
    monkeypatch.setenv("OCLGRIND_DATA_RACES", "1")
    monkeypatch.setenv("OCLGRIND_UNIFORM_WRITES", "1")
    monkeypatch.setenv("OCLGRIND_MAX_ERRORS", str(2**30))  # It counts over the whole process, and then goes quiet.
    monkeypatch.setenv("OCLGRIND_NUM_THREADS", "1")
    return lambda: capfd.readouterr().err
