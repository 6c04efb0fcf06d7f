"""Runs a test in a process of its own, so that the stand-in driver never meets another test, or a real driver."""

import functools
import gc
import importlib
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

from support.cuda.driver import Driver

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["pytest", "onnx", "onnxruntime", "llvmlite.binding", "cuda.bindings.driver", "buildtc.rules.build"]
)


def with_driver(test):
    """The `driver` fixture gives Driver's arguments, and the test gets the Driver.

    It also fails if it breaks a rule of the driver API, or leaves anything allocated or current.
    """

    @functools.wraps(test)
    def in_parent(**fixtures):
        with ProcessPoolExecutor(1, _PROCESSES) as child:
            failure = child.submit(_in_child, test.__module__, test.__name__, **fixtures).result()
        if failure:
            pytest.fail(failure, pytrace=False)

    return in_parent


def _in_child(module, name, /, driver, **fixtures):
    driver = Driver(*driver)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(driver=driver, **fixtures)
        gc.collect()
        assert not (driver.misuses or driver.held or driver.contexts)
    except BaseException:
        return f"{traceback.format_exc()}\nMisuses: {driver.misuses}\nStill held: {driver.held}"
