"""Real processes that start at once: they are forked from a server that has spent the seconds on imports."""

import ast
import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import Connection
from unittest import mock

from parfocal.cli import main
from parfocal.distributed import launcher


def fork_server():
    """The context of `multiprocessing`. Its server has run nothing, so it has no threads and no state of a test."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preload"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    return context


class Forked:
    """As much of `subprocess.Popen` as is needed. `function` gets the descriptors of `pass_fds` after `arguments`."""

    def __init__(self, function, arguments, env=None, stdout=1, stderr=2, pass_fds=(), start_new_session=False):
        with ExitStack() as stack:
            files = [stack.enter_context(Connection(os.dup(number))) for number in (stdout, stderr, *pass_fds)]
            start = function, arguments, dict(env or os.environ), files, start_new_session
            self._process = fork_server().Process(target=_run, args=start)
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, "the process hangs"
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


class ForkedCommand(Forked):
    """`parfocal` with these arguments."""

    def __init__(self, arguments, **options):
        self._outputs = {name: tempfile.TemporaryFile("w+") for name in ("stdout", "stderr")}  # noqa: SIM115
        files = {name: file.fileno() for name, file in self._outputs.items()}
        super().__init__(_command, list(map(str, arguments)), **(files | options))

    def communicate(self, timeout=None):
        self.wait(timeout)
        for file in self._outputs.values():
            file.seek(0)
        return tuple(file.read() for file in self._outputs.values())


def forked_supervisor(command, env, stdin, stdout):
    """Stands for the launcher's `Popen`. The commands that tests start still launch a fresh interpreter."""
    folder = ast.literal_eval(command[-1].partition("; supervise(")[2].rsplit(",", 2)[0])
    reading, writing = os.pipe()
    process = Forked(_supervise, [folder], env, stdout=2, pass_fds=[writing])
    os.close(writing)
    process.stdout = os.fdopen(reading, "rb")
    return process


def _run(function, arguments, environment, files, start_new_session):
    if start_new_session:
        os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for number, file in enumerate(files[:2], 1):
        os.dup2(file.fileno(), number)
        file.close()
    function(*arguments, *(os.dup(file.fileno()) for file in files[2:]))


def _command(*arguments):
    sys.argv = ["parfocal", *arguments]
    main()


def _supervise(folder, pipe):
    launcher.supervise(folder, os.getppid(), pipe)
