"""Assembling a run, the loop, checkpoints, evaluation and the run folder."""
