"""The parts of an engine that tests watch or disturb. Only this file knows where they are."""

import contextlib
import time
from unittest import mock

from outrider.engine.scheduling import reading_ahead


def runner_of(engine):
    return engine._parts.runner


def scheduler_of(engine):
    return engine._parts.scheduler


def worker_of(engine):
    return engine._parts.worker


def budget_of(engine):
    return engine._parts.runtime.budget


def target_of(engine):
    return engine._parts.target


def drafters_of(engine):
    return [drafter for drafter, _ in engine._parts.chosen]


def estimates_of(engine):
    return scheduler_of(engine)._planner.estimates


def settle(engine):
    """Wait until it has nothing left to read ahead."""
    while worker_of(engine).call(lambda: scheduler_of(engine).ahead.busy):
        time.sleep(0.001)


@contextlib.contextmanager
def settling(engine):
    """Have the next turn of each answer read ahead with no delay, and wait for that at the end."""
    with mock.patch.object(reading_ahead, "_GRACE", 0):
        yield
        settle(engine)
