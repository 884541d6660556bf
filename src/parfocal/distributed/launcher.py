"""Running a job on the processes that a recipe asks for: this one, torchrun's, or ranks started here.

For the last, a supervisor is started as a fresh interpreter. It starts the ranks, on Linux by forks, so neither
the caller's threads nor its `__main__` matter. Outcomes come back through pipes, as the cause may be a full disk.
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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from parfocal.config.sections.execution import Execution
from parfocal.core.errors import Interrupted, LostPeerError, ParfocalError, RunFailedError, first_line
from parfocal.core.io.files import writing
from parfocal.core.messages import log, quiet
from parfocal.core.system import processes
from parfocal.core.system.exit_status import how_it_ended
from parfocal.core.system.processes import launched_by_torchrun
from parfocal.distributed.process_group import ProcessGroup, alone, joined, joined_under_torchrun
from parfocal.layout.devices import find_device

T = TypeVar("T")
Job = Callable[[ProcessGroup], T]

_OUTCOME = b"parfocal: the outcome follows\n"
_LOST_PEER = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "Socket closed",
    "ncclRemoteError",
)


def run_job(job: Job[T], execution: Execution, check: Callable[[ProcessGroup], object]) -> T:
    """Run `job` on each process, and return the main one's result. `check` refuses bad input before any is started."""
    if launched_by_torchrun():
        with _lost_peer_explained(), joined_under_torchrun(execution.device) as process_group:
            return job(process_group)
    if execution.processes == 1:
        with alone(execution.device) as process_group:
            return job(process_group)
    device = find_device(execution.device, execution.processes)
    with quiet():
        check(ProcessGroup(device, size=execution.processes, host_size=execution.processes))
    return launch(job, execution.processes, execution.device)


def on_main(action: Callable[[], T], execution: Execution) -> T:
    """Between jobs: torchrun's main process acts, and all get its result or its error."""
    return run_job(lambda group: group.from_main(action), execution, id) if launched_by_torchrun() else action()


@dataclass(frozen=True)
class _Order(Generic[T]):
    job: Job[T]
    count: int
    device: str
    log_level: int
    start_method: str


def launch(job: Job[T], count: int, device: str) -> T:
    """Start `count` ranks that talk over loopback, and wait. If one fails, the others are ended."""
    loopback = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo0")
    environment = {
        "OMP_NUM_THREADS": str(max(1, processes.usable_cores() // count)),
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that an import cannot start CUDA before the fork
        "PYTHONPATH": os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path),
    }
    with ExitStack() as stack:
        with writing("in the temporary folder"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="parfocal-"))
            Path(folder, "order").write_bytes(
                pickle.dumps(_Order(job, count, device, log.level, processes.START_METHOD))
            )
        order = f"{folder!r}, {os.getpid()}, pipe"
        # The outcome takes the place of its standard output, as Windows can hand on no other descriptor.
        program = f"import os; pipe = os.dup(1); os.dup2(2, 1); from {__name__} import supervise; supervise({order})"
        lifeline = subprocess.DEVNULL if sys.platform == "linux" else subprocess.PIPE  # see `die_with_parent`
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-c", program], env=environment, stdin=lifeline, stdout=subprocess.PIPE
        )
        stack.enter_context(supervisor)
        stack.callback(supervisor.kill)
        assert supervisor.stdout is not None
        outcomes = []
        with processes.on_stop_signals(partial(processes.pass_on, supervisor.pid)):
            with suppress(EOFError, pickle.UnpicklingError):
                any(line == _OUTCOME for line in supervisor.stdout)  # Python's start-up files may print first
                outcomes.append(pickle.load(supervisor.stdout))
            supervisor.wait()
    if not outcomes:
        if -supervisor.returncode in processes.STOP_SIGNALS:
            raise Interrupted("Stopped before training began.", -supervisor.returncode)
        raise RunFailedError(f"The launcher {how_it_ended(supervisor.returncode)}.")
    (outcome,) = outcomes
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome  # type: ignore[no-any-return]


def supervise(folder: str, parent: int, pipe: int) -> None:
    processes.die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    order: _Order[Any] = pickle.loads(Path(folder, "order").read_bytes())
    context: Any = multiprocessing.get_context(order.start_method)
    ranks, inboxes = [], {}
    for rank in range(order.count):
        inbox, outbox = context.Pipe(duplex=False)
        ranks.append(context.Process(target=_rank, args=(order, folder, rank, os.getpid(), outbox)))
        ranks[-1].start()
        outbox.close()
        inboxes[inbox] = rank
    outcomes: dict[int, Any] = {}

    def listen(seconds: float, *sentinels: int) -> None:
        for ready in wait([*inboxes, *sentinels], seconds):
            if not isinstance(ready, int):
                rank = inboxes.pop(ready)
                outcomes.update((rank, outcome) for outcome in _received(ready))

    def pass_on(number: int) -> None:
        for process in ranks:
            if process.exitcode is None:
                processes.pass_on(process.pid, number)

    with processes.on_stop_signals(pass_on):
        while not any(process.exitcode for process in ranks) and (running := [p for p in ranks if p.is_alive()]):
            listen(1, *(process.sentinel for process in running))
        failed = {rank: process.exitcode for rank, process in enumerate(ranks) if process.exitcode}
        for process in ranks:
            process.kill()
            process.join()
        listen(0)
    with os.fdopen(pipe, "wb") as file:
        file.write(b"\n" + _OUTCOME)
        pickle.dump(_first_cause(failed, outcomes) if failed else outcomes[0], file)


def _received(inbox: Any) -> list[Any]:
    """The one outcome that a process sends, or none if it has died."""
    try:
        data = inbox.recv_bytes()
    except (EOFError, OSError):
        return []
    return [pickle.loads(data)]


def _rank(order: _Order[Any], folder: str, rank: int, parent: int, outbox: "Connection[Any, Any]") -> None:
    processes.die_with_parent(parent)
    log.setLevel(order.log_level)
    processes.START_METHOD = order.start_method
    outcome: Any = None
    try:
        store = dist.FileStore(str(Path(folder, "store")), order.count)
        with _lost_peer_explained(), joined(order.device, store, rank, order.count, rank, order.count) as process_group:
            try:
                outcome = order.job(process_group)
            except Interrupted as interruption:  # all ranks stop together, so they can part in good order
                outcome = interruption
    except ParfocalError as error:
        outcome = error
    except Exception:
        outcome = RunFailedError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
    outbox.send_bytes(pickle.dumps(outcome))
    with suppress(OSError):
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
    errors = [outcome for _, outcome in sorted(outcomes.items()) if isinstance(outcome, Exception)]
    if own_faults := [error for error in errors if not isinstance(error, LostPeerError)]:
        return own_faults[0]
    for rank, code in failed.items():
        if -code in processes.STOP_SIGNALS:
            return Interrupted("Stopped before the next checkpoint.", -code)
        if rank not in outcomes:
            return RunFailedError(f"Rank {rank} {how_it_ended(code)}. --resume goes on from the last checkpoint.")
    return errors[0]
