"""The loop: it counts steps, and says when to log, evaluate and save."""

import signal
from contextlib import closing

from parfocal.core.errors import Interrupted
from parfocal.core.progress import Progress
from parfocal.core.system.processes import on_stop_signals
from parfocal.training.run import Run
from parfocal.training.stop_signal import StopAskedError, StopSignal


def run_loop(run: Run) -> None:
    stop = StopSignal(run.process_group)
    with on_stop_signals(stop.hear):
        try:
            if run.owes_evaluation:
                run.evaluate(stop.check_stop)
            _train(run, stop)
            run.finish(stop.check_stop)
        except StopAskedError as asked:
            run.save()
            run.end("interrupted")
            raise Interrupted(
                f"Stopped by {signal.Signals(asked.number).name} at step {run.step}, and saved step {run.saved_at}. "
                "The same command with --resume goes on.",
                asked.number,
            ) from None


def _train(run: Run, stop: StopSignal) -> None:
    triggers = run.triggers
    steps = range(run.step, run.step if run.has_given_up else triggers.stop)
    with closing(run.batches(steps)) as batches, Progress("training", triggers.total, run.step) as progress:
        for batch in batches:
            run.train_step(batch)
            if triggers.logs(run.step):
                run.log()
            progress.advance(note=run.note)
            if triggers.evaluates(run.step):
                run.evaluate(stop.check_stop)
            # Signals and clocks differ between processes, and all must act alike.
            number, saves = run.process_group.highest(stop.number, triggers.saves(run.step))
            if run.has_given_up or run.step == triggers.stop:
                break
            if number:
                raise StopAskedError(number)
            if saves:
                run.save()
