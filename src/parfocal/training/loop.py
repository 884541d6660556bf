"""The loop: it counts updates, and says when to log, evaluate and save."""

import signal
from contextlib import closing

from parfocal.core.errors import Interrupted
from parfocal.core.progress import Progress
from parfocal.core.system.processes import on_stop_signals
from parfocal.training.run import Run


def run_loop(run: Run) -> None:
    cadence, heard = run.cadence, [0]
    steps = range(run.step, run.step if run.has_given_up else cadence.stop)
    with (
        on_stop_signals(heard.append),
        closing(run.batches(steps)) as batches,
        Progress("training", cadence.total, run.step) as progress,
    ):
        for batch in batches:
            run.update(batch)
            if cadence.logs(run.step):
                run.log()
            progress.advance(note=run.note)
            if cadence.evaluates(run.step):
                run.evaluate()
            # Signals and clocks differ between processes, and all must act alike.
            stop_signal, saves = run.team.highest(heard[-1], cadence.saves(run.step))
            if run.has_given_up or run.step == cadence.stop:
                break
            if stop_signal or saves:
                run.save()
            if stop_signal:
                run.end("interrupted")
                raise Interrupted(
                    f"Stopped by {signal.Signals(stop_signal).name} at update {run.step}, and saved update "
                    f"{run.saved_at}. The same command with --resume goes on.",
                    stop_signal,
                )
        run.finish()
