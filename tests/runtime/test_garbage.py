import subprocess
import sys

import pytest

COLLECTING_AT_THE_EXIT = """
import gc, threading, torch
import fedloom.runtime.runtime

class Run:
    def __del__(self):
        has_begun.set()

has_begun, run = threading.Event(), Run()
run.weights, run.itself = [torch.empty(1000) for _ in range(100_000)], run
del run
threading.Thread(target=gc.collect, daemon=True).start()
has_begun.wait()
"""


@pytest.mark.system
def test_a_thread_that_collects_a_runs_tensors_at_the_exit_does_not_abort_the_process():
    done = subprocess.run([sys.executable, "-c", COLLECTING_AT_THE_EXIT], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
