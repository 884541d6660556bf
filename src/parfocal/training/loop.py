"""The loop: it counts steps, and says when to log, evaluate and save."""

import signal
from contextlib import closing

from parfocal.core.errors import Interrupted
from parfocal.core.progress import Progress
from parfocal.core.system.processes import on_stop_signals
from parfocal.training.run import Run


def run_loop(run: Run) -> None:
    triggers, heard = run.triggers, [0]
    steps = range(run.step, run.step if run.has_given_up else triggers.stop)
    with (
        on_stop_signals(heard.append),
        closing(run.batches(steps)) as batches,
        Progress("training", triggers.total, run.step) as progress,
    ):
        for batch in batches:
            run.train_step(batch)
            if triggers.logs(run.step):
                run.log()
            progress.advance(note=run.note)
            if triggers.evaluates(run.step):
                run.evaluate()
            # Signals and clocks differ between processes, and all must act alike.
            stop_signal, saves = run.process_group.highest(heard[-1], triggers.saves(run.step))
            if run.has_given_up or run.step == triggers.stop:
                break
            if stop_signal or saves:
                run.save()
            if stop_signal:
                run.end("interrupted")
                raise Interrupted(
                    f"Stopped by {signal.Signals(stop_signal).name} at step {run.step}, and saved step "
                    f"{run.saved_at}. The same command with --resume goes on.",
                    stop_signal,
                )
        run.finish()
