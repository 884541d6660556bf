"""Running a job on the processes that a recipe asks for: this one, torchrun's, or ranks started here.

For the last, a supervisor is started as a fresh interpreter. It imports PyTorch once and forks the ranks, so neither
the caller's threads nor its `__main__` matter.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from parfocal.core import processes
from parfocal.core.errors import Interrupted, LostPeerError, ParfocalError, RunFailedError, first_line
from parfocal.core.messages import log, quiet
from parfocal.execution.devices import find_device
from parfocal.execution.team import Team, alone, joined, joined_under_torchrun, launched_by_torchrun
from parfocal.recipe.execution import Execution

T = TypeVar("T")
Job = Callable[[Team], T]

_LOST_PEER = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "Socket closed",
    "ncclRemoteError",
)


def run_job(job: Job[T], execution: Execution, check: Callable[[Team], object]) -> T:
    """Run `job` on each process, and return the main one's result. `check` refuses bad input before any is started."""
    if launched_by_torchrun():
        with _lost_peer_explained(), joined_under_torchrun(execution.device) as team:
            return job(team)
    if execution.processes == 1:
        with alone(execution.device) as team:
            return job(team)
    device = find_device(execution.device, execution.processes)
    with quiet():
        check(Team(device, size=execution.processes, host_size=execution.processes))
    return launch(job, execution.processes, execution.device)


@dataclass(frozen=True)
class _Order(Generic[T]):
    job: Job[T]
    count: int
    device: str
    log_level: int


def launch(job: Job[T], count: int, device: str) -> T:
    """Start `count` ranks that talk over loopback, and wait. If one fails, the others are ended."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {
        "OMP_NUM_THREADS": str(max(1, processes.usable_cores() // count)),
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that an import cannot start CUDA before the fork
        "PYTHONPATH": os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path),
    }
    with tempfile.TemporaryDirectory(prefix="parfocal-") as folder:
        order = _Order(job, count, device, log.level)
        Path(folder, "order").write_bytes(pickle.dumps(order))
        program = f"from {__name__} import supervise; supervise({folder!r}, {os.getpid()})"
        supervisor = subprocess.Popen([sys.executable, "-P", "-c", program], env=environment, stdin=subprocess.DEVNULL)
        try:
            with processes.on_stop_signals(supervisor.send_signal):
                supervisor.wait()
        finally:
            supervisor.kill()
        if not Path(folder, "outcome").exists():
            if -supervisor.returncode in processes.STOP_SIGNALS:
                raise Interrupted("Stopped before training began.", -supervisor.returncode)
            raise RunFailedError(f"The launcher {_ending(supervisor.returncode)}.")
        outcome = pickle.loads(Path(folder, "outcome").read_bytes())
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome  # type: ignore[no-any-return]


def supervise(folder: str, parent: int) -> None:
    processes.die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    order: _Order[Any] = pickle.loads(Path(folder, "order").read_bytes())
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ranks = [context.Process(target=_rank, args=(order, folder, rank, os.getpid())) for rank in range(order.count)]
    for process in ranks:
        process.start()

    def pass_on(number: int) -> None:
        for process in ranks:
            if process.exitcode is None:
                os.kill(process.pid, number)

    with processes.on_stop_signals(pass_on):
        while not any(process.exitcode for process in ranks) and (running := [p for p in ranks if p.is_alive()]):
            wait([process.sentinel for process in running], timeout=1)
        failed = {rank: process.exitcode for rank, process in enumerate(ranks) if process.exitcode}
        for process in ranks:
            process.kill()
            process.join()
    outcomes = {
        rank: pickle.loads(path.read_bytes())
        for rank in range(order.count)
        if (path := Path(folder, str(rank))).exists()
    }
    Path(folder, "outcome").write_bytes(pickle.dumps(_first_cause(failed, outcomes) if failed else outcomes[0]))


def _rank(order: _Order[Any], folder: str, rank: int, parent: int) -> None:
    processes.die_with_parent(parent)
    log.setLevel(order.log_level)
    outcome: Any = None
    try:
        store = dist.FileStore(str(Path(folder, "store")), order.count)
        with _lost_peer_explained(), joined(order.device, store, rank, order.count, rank, order.count) as team:
            try:
                outcome = order.job(team)
            except Interrupted as interruption:  # all ranks stop together, so they can part in good order
                outcome = interruption
    except ParfocalError as error:
        outcome = error
    except Exception:
        outcome = RunFailedError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
    Path(folder, f"{rank}.partial").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.partial").rename(Path(folder, str(rank)))
    sys.stderr.flush()
    os._exit(int(isinstance(outcome, Exception)))


@contextmanager
def _lost_peer_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, dist.DistError, CheckpointException) as error:
        if any(sign in str(error) for sign in _LOST_PEER):
            raise LostPeerError(f"Another rank has gone; its own error is the cause. ({first_line(error)})") from error
        raise


def _first_cause(failed: dict[int, int], outcomes: dict[int, Any]) -> BaseException:
    errors = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
    if own_faults := [error for error in errors if not isinstance(error, LostPeerError)]:
        return own_faults[0]
    for rank, code in failed.items():
        if -code in processes.STOP_SIGNALS:
            return Interrupted("Stopped before the next checkpoint.", -code)
        if rank not in outcomes:
            return RunFailedError(f"Rank {rank} {_ending(code)}. --resume goes on from the last checkpoint.")
    return errors[0]


def _ending(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    return f"was killed by {signal.Signals(-code).name}" + (", perhaps for lack of memory" if code == -9 else "")
