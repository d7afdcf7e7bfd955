"""A run as a flow sees it: the engine's run with its checkpoints, its tracker and its timings."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import psutil

from fedloom.core import reads
from fedloom.core.process_age import process_age_s
from fedloom.engine.checkpoints import Checkpoints
from fedloom.engine.run import Phase, Run
from fedloom.engine.tables import Row
from fedloom.runtime import run_code
from fedloom.runtime.callbacks import Status, Summary
from fedloom.runtime.mlflow.client import attach_files
from fedloom.runtime.mlflow.tracker import Tracker
from fedloom.runtime.provenance import READS_TAG
from fedloom.runtime.run_code import RunCode, training_references
from fedloom.runtime.runtime import Runtime
from fedloom.storage.lease import Lease

_MEMORY_AGE_S = 2.0


class TrackedRun:
    """The engine's run, together with its checkpoints, its run in MLflow and its lease."""

    def __init__(self, run: Run, runtime: Runtime, checkpoints: Checkpoints, tracker: Tracker, lease: Lease) -> None:
        self.run = run
        self.runtime = runtime
        self.checkpoints = checkpoints
        self.tracker = tracker
        self.lease = lease
        self._code = RunCode()
        self.stopwatch = Stopwatch(runtime.executor.memory_mb)
        self.unlogged: list[Row] = []
        self.latest: Row = dict(run.state.last_row)
        self.until: Callable[[Row], bool] | None = None
        """A trial pauses at the first evaluation whose row this accepts."""

    @property
    def is_paused(self) -> bool:
        return bool(self.until and self.until(self.run.state.last_row) and not self.run.ending)

    @property
    def goes_on(self) -> bool:
        return not self.run.ending and not self.is_paused

    @contextlib.contextmanager
    def observe(self, phase: Phase) -> Iterator[None]:
        """Wrap a phase of the round loop: time it, keep its metrics for MLflow, and tell the callback."""
        if phase == "train" and self.runtime.stop.is_set():
            raise KeyboardInterrupt
        lap = self.stopwatch.lap() if phase == "evaluate" else {}
        with self.stopwatch.timing(phase):
            yield
        if phase == "aggregate":
            self.stopwatch.count_round()
        elif phase == "evaluate":
            row = self.run.state.last_row | lap | self.stopwatch.metrics()
            self.unlogged.append(row)
            self.latest |= row
        if phase != "train":
            self.runtime.callback.advanced(self.run)

    def keep_code(self, code: RunCode) -> None:
        """Save the run's code, unless it is as it was last saved: in the store for a resume, and in MLflow."""
        if code == self._code:
            return
        content = code.dump()
        attach_files(self.tracker.uri, self.tracker.run_id, {run_code.FILE: content})
        self.tracker.tag({READS_TAG: str(len(code.read))})
        self.checkpoints.folder.write(run_code.FILE, content)
        self._code = code

    def note_reads(self) -> None:
        """Add what the user's code has read, here and on the workers. Call it before saving what came of that."""
        if training_references(self.run.options):
            logs = self.runtime.executor.client.run(reads.log, on_error="ignore")
            self.keep_code(self._code.with_reads(self.run.options, logs.values()))

    def summary(self, status: Status, reason: str, weights_sha256: str | None = None) -> Summary:
        return Summary(
            self.tracker.run_id,
            status,
            reason,
            self.run.state.round,
            self.run.state.time_us / 1e6,
            self.latest,
            weights_sha256,
            self.tracker.url,
            main_metric=self.run.main_metric.name,
        )


class Stopwatch:
    """Real time and memory, as the system/ metrics. Unlike all others they do not repeat, and a resume resets them."""

    def __init__(self, worker_memory_mb: Callable[[], float]) -> None:
        self._worker_memory_mb = worker_memory_mb
        self._started = time.monotonic()
        self._lap_started = self._started
        self._lap_rounds = 0
        self._seconds: dict[str, float] = defaultdict(float)
        self._memory: dict[str, float] = {}
        self._memory_read = -_MEMORY_AGE_S

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[stage] += time.monotonic() - start

    def count_round(self) -> None:
        if "first_round" in self._seconds:
            self._lap_rounds += 1
            return
        # The first round also pays for the workers' imports, so it is counted as start-up.
        self._seconds["first_round"] = process_age_s()
        self._lap_started = time.monotonic()

    def lap(self) -> dict[str, float]:
        """The mean time of a round since the last lap, with whatever else was done meanwhile."""
        now = time.monotonic()
        rounds = self._lap_rounds
        since = self._lap_started
        self._lap_started = now
        self._lap_rounds = 0
        return {"system/round_s": (now - since) / rounds} if rounds else {}

    def metrics(self) -> dict[str, float]:
        if time.monotonic() - self._memory_read > _MEMORY_AGE_S:
            self._memory_read = time.monotonic()
            self._memory = {
                "system/driver_memory_mb": psutil.Process().memory_info().rss / 2**20,
                "system/worker_memory_mb": self._worker_memory_mb(),
            }
        seconds = {f"system/{stage}_s": spent for stage, spent in self._seconds.items()}
        return {"system/elapsed_s": self.elapsed_s, **seconds, **self._memory}
