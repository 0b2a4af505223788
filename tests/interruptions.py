"""Real kills and real failed writes, for the tests of output folders."""

import itertools
import os
import signal
import sys
import traceback
from contextlib import contextmanager

import pytest

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, symbolic links or resource limits")
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


def kills(prepare, action, events=CHANGES):
    """Call `prepare`, run `action` in a child that is killed before its first change to a folder, and yield.

    Then do the same with the second change, and so on, until the child finishes.
    """
    for allowed in itertools.count():
        prepare()
        if not (child := os.fork()):
            _run_until_killed(action, allowed, events)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            return
        assert status == -signal.SIGKILL
        yield


def _run_until_killed(action, allowed, events):
    changes = itertools.count()

    def watch(event, _):
        if event in events and next(changes) == allowed:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(watch)
        action()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


@contextmanager
def file_size_limit(size):
    """Make a write fail once its file passes `size` bytes, as on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
