"""Runs the command until its first step has ended, and prints the time. Its imports are the command's own."""

import os
import sys
import time

from parfocal.cli import commands, main
from parfocal.core.system.allocator import TUNABLES


def with_a_stop(name):
    function = imported(name)
    from parfocal.training.run import Run

    step = Run.train_step
    Run.train_step = lambda *arguments: (step(*arguments), print(f"value: {time.time()}", flush=True), os._exit(0))
    return function


if __name__ == "__main__":
    if os.environ.get("GLIBC_TUNABLES") != TUNABLES:  # as the command starts itself again
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": TUNABLES})
    imported, commands.imported = commands.imported, with_a_stop
    main()
