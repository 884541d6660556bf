import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file

import parfocal
from parfocal import BadInputError, RunFailedError
from parfocal.api.eval import _evaluate
from parfocal.config.loader import load_recipe
from parfocal.inference.evaluator import evaluator_of
from parfocal.inference.source import find_model
from parfocal.training.job import TrainingJob
from parfocal.training.runs.folder import RunFolder

from support import (
    TINY_CNN,
    TINY_RESNET,
    TINY_VIT,
    as_arguments,
    assert_identical,
    child_environment,
    last_state,
    logged,
    start_command,
    wait_until,
    worst_error,
    write_photos,
)
from support.ranks import as_two_hosts, held_values, on_ranks, overflow_on_last_rank

HELD_BACK = {
    "augment.custom": [
        {"name": "support.user_code:note_process", "args": {"folder": "."}},
        {"name": "support.user_code:pause_at", "args": {"gate": "gate", "after": 8}},
    ],
    "train.steps": 200,
    "log.every": 2,
    "checkpoint.every": 4,
    "evaluate.every": 0,
    "data.workers": 0,
}


def training(source, overrides, folder):
    return TrainingJob(
        load_recipe(source, overrides), RunFolder(Path(folder).absolute()), resume=True, trust_code=False
    )


def test_a_run_moves_between_layouts(photos):
    settings = TINY_VIT | {
        "train.batch_size": 24,
        "train.steps": 10,
        "ema": 0.9,
        "augment.mixup": 0.5,
        "optimizer.clip": 1.0,
    }
    settings |= {"optimizer.eps": 1e-4}  # Adam would blow the rounding of zero gradients up to whole steps
    whole = parfocal.train(photos, settings, output="whole")
    staged = {"execution": {"processes": 4, "pipeline": 2, "shard": True, "device": "cpu"}, "train.stop_at": 5}
    parfocal.train(photos, settings | staged, output="parts")
    assert len(list(Path("parts/checkpoints/step-00000005/tensors").iterdir())) == 4
    parts = parfocal.train(photos, settings | {"execution.processes": 3}, output="parts", resume=True)
    assert worst_error(last_state("parts"), last_state("whole")) < 1e-4
    assert worst_error(load_file("parts/model.safetensors"), load_file("whole/model.safetensors")) < 1e-4
    assert parts.metrics == whole.metrics


@pytest.mark.slow
def test_every_layout_reads_back_exactly_what_any_other_wrote(photos):
    settings = TINY_RESNET | {
        "train.batch_size": 24,
        "train.norm_batch": 4,
        "train.steps": 4,
        "ema": 0.9,
        "data.val": 0,
    }
    layouts = {
        "replicas": {},
        "shards": {"execution.shard": True},
        "stages": {"execution.pipeline": 3},
        "half shards": {"execution.shard": True, "execution.precision": "bf16", "execution.half.weights": True},
    }
    jobs = {}
    for name, layout in layouts.items():
        jobs[f"{name} whole"] = training(photos, settings | layout, f"{name}-whole")
        jobs[f"{name} begun"] = training(photos, settings | layout | {"train.stop_at": 2}, name)
        jobs[f"{name} resumed"] = training(photos, settings | layout, name)
    parfocal.train(photos, settings | {"train.stop_at": 2}, output="moved")
    jobs["moved"] = training(photos, settings | layouts["shards"], "moved")
    on_ranks(3, jobs)
    for name in layouts:
        assert_identical(last_state(name), last_state(f"{name}-whole"))
    expected = last_state(parfocal.train(photos, settings, output="alone").run)
    assert {name: tensor.shape for name, tensor in last_state("moved").items()} == {
        n: t.shape for n, t in expected.items()
    }
    deployed = {name.removeprefix("ema/"): t for name, t in last_state("shards").items() if name.startswith("ema/")}
    assert_identical(load_file("shards/model.safetensors"), deployed)


@pytest.mark.parametrize("processes", [2, 3])
def test_evaluation_counts_each_image_once_on_any_layout(run, photos, processes):
    write_photos(Path("many"), 34, seed=2)
    Path("many/red/0.jpg").unlink()
    shutil.copytree(Path("many/green"), "two/blue", ignore=lambda _, names: sorted(names)[2:])
    settings = TINY_CNN | {"model.pretrained": run.run, "train.steps": 0, "train.batch_size": 12, "train.norm_batch": 2}
    settings |= {"data.val": {"many": "many", "two": "two"}}
    layouts = {"replicas": {}, "shards": {"execution.shard": True}, "stages": {"execution.pipeline": processes}}
    jobs = {name: training(photos, settings | layout, name) for name, layout in layouts.items()}
    jobs["command"] = partial(_evaluate, evaluator_of(find_model(run.run, {"data.val": "many"})))
    results = on_ranks(processes, jobs)
    expected = logged(parfocal.train(photos, settings, output="alone").run, "eval")
    assert [entry["samples"] for entry in expected] == [101, 2]
    for name in layouts:
        assert logged(name, "eval") == [entry | {"val_loss": pytest.approx(entry["val_loss"])} for entry in expected]
    assert (results["command"].samples, results["command"].per_class) == (101, expected[0]["per_class"])


def test_a_rank_holds_only_its_share_and_all_skip_an_overflow_together():
    fp16 = TINY_VIT | {"execution.precision": "fp16", "execution.loss_scale.initial": 64, "ema": 0.5}
    layouts = {"replicas": {}, "shards": {"execution.shard": True}, "stages": {"execution.pipeline": 2}}
    jobs = {name: held_values(TINY_VIT | layout) for name, layout in layouts.items()}
    jobs |= {f"overflow in {name}": overflow_on_last_rank(fp16 | layout) for name, layout in layouts.items()}
    results = on_ranks(2, jobs)
    whole = results["replicas"][0]
    for name in ("shards", "stages"):
        assert sum(results[name]) == whole
        assert max(results[name]) <= 0.6 * whole
    assert [results[f"overflow in {name}"] for name in layouts] == [[("unchanged", 32.0)] * 2] * 3


def test_the_head_is_fitted_alike_and_labels_follow_substitutes_down_a_pipeline(run, photos):
    shutil.copytree(photos, "d")
    Path("d/train/red/1.jpg").write_bytes(b"")
    settings = TINY_CNN | {
        "model.pretrained": run.run,
        "model.new_head": True,
        "train.steps": 5,
        "optimizer.name": "sgd",
    }
    alone = parfocal.train("d", settings, output="alone")
    staged = parfocal.train("d", settings | {"execution.processes": 2, "execution.pipeline": 2}, output="staged")
    assert staged.skipped == alone.skipped != []
    assert [entry["loss"] for entry in logged("staged", "train")] == pytest.approx(
        [e["loss"] for e in logged("alone", "train")], rel=1e-3
    )


def test_divergence_in_a_pipeline_names_the_layer(photos):
    own = {"model.name": "support.user_code:takes_log_of_negatives", "model.args": {}, "execution.pipeline": ["4"]}
    with pytest.raises(RunFailedError, match=r"not finite is 5 \(Logarithm\)"):
        parfocal.train(photos, TINY_CNN | own | {"execution.processes": 2})


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def rank_ids():
    return [int(path.read_text()) for path in sorted(Path().glob("rank-*"))]


def test_the_failing_ranks_own_error_is_the_one_raised(photos):
    failing = {"name": "support.user_code:fail_on_rank", "args": {"rank": 1, "after": 10}}
    settings = TINY_VIT | HELD_BACK | {"augment.custom.1": failing, "execution.processes": 2}
    with pytest.raises(BadInputError, match="disk is on fire"):
        parfocal.train(photos, settings)
    assert [is_running(process_id) for process_id in rank_ids()] == [False, False]


@pytest.mark.parametrize("event", ["a rank is killed", "the command is killed", "the command is told to stop"])
def test_launched_ranks_end_with_each_other(photos, event):
    Path("gate").touch()
    process = start_command("train", photos, *as_arguments(TINY_VIT | HELD_BACK), "execution.processes=2", "-o", "run")
    try:
        wait_until(lambda: len(logged("run", "train")) >= 2 or process.poll() is not None)
        target = rank_ids()[1] if event == "a rank is killed" else process.pid
        os.kill(target, signal.SIGTERM if event == "the command is told to stop" else signal.SIGKILL)
        _, errors = process.communicate(timeout=30)
    finally:
        process.kill()
    wait_until(lambda: not any(map(is_running, rank_ids())), seconds=10)
    if event == "a rank is killed":
        assert (process.returncode, errors.splitlines()[-1][:36]) == (1, "error: Rank 1 was killed by SIGKILL,")
    elif event == "the command is told to stop":
        assert (process.returncode, json.loads(Path("run/run.json").read_text())["status"]) == (143, "interrupted")


class TwoHosts:
    """Two torchrun agents on loopback, with one rank each."""

    def __init__(self, arguments, restarts):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=1",
            "--local-addr=127.0.0.1",
        ]
        torchrun += [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            "--rdzv-id=test",
            f"--max-restarts={restarts}",
        ]
        self.logs = [Path(f"agent-{number}.log") for number in range(2)]
        self.agents = []
        for number, log in enumerate(self.logs):
            command = [*torchrun, f"--rdzv-conf=is_host={1 - number}", "-m", "parfocal", *map(str, arguments)]
            with log.open("w") as file:
                environment = child_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
                self.agents.append(subprocess.Popen(command, stdout=file, stderr=file, env=environment))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for agent in self.agents:
            agent.terminate()
            agent.wait()
        print(*(log.read_text() for log in self.logs), file=sys.stderr)

    def kill_rank_1_after_a_checkpoint(self):
        wait_until(
            lambda: list(Path("run/checkpoints").glob("step-*")) or any(a.poll() is not None for a in self.agents)
        )
        victims = rank_ids()
        os.kill(victims[1], signal.SIGKILL)
        return victims

    def exit_codes(self, seconds):
        deadline = time.monotonic() + seconds
        return [agent.wait(max(0.0, deadline - time.monotonic())) for agent in self.agents]


@pytest.mark.slow
def test_two_hosts_restart_after_a_killed_rank_and_end_as_if_undisturbed(photos):
    settings = TINY_VIT | HELD_BACK | {"train.steps": 60, "ema": 0.9}
    undisturbed = parfocal.train(photos, settings | {"execution.processes": 2}, output="undisturbed")
    Path("gate").touch()
    with TwoHosts(["train", photos, *as_arguments(settings), "-o", "run", "--resume"], restarts=2) as hosts:
        hosts.kill_rank_1_after_a_checkpoint()
        Path("gate").unlink()
        assert hosts.exit_codes(240) == [0, 0]
        printed = "".join(log.read_text() for log in hosts.logs)
    assert (printed.count("Resuming from step"), printed.count("Finished after 60 steps")) == (1, 1)
    assert_identical(last_state("run"), last_state(undisturbed.run))
    assert [entry["step"] for entry in logged("run", "train")] == [1, *range(2, 61, 2)]


@pytest.mark.slow
def test_two_hosts_restart_with_half_the_micro_batch_when_one_runs_out_of_memory(photos):
    settings = TINY_VIT | {"train.steps": 6, "checkpoint.every": 2, "optimizer.name": "sgd"}
    roomy = parfocal.train(photos, settings, output="roomy")
    arguments = as_arguments(settings | {"custom_task": "support.user_code:TooLargeOnRankOne"})
    with TwoHosts(["train", photos, *arguments, "-o", "run", "--resume"], restarts=2) as hosts:
        assert hosts.exit_codes(240) == [0, 0]
        printed = "".join(log.read_text() for log in hosts.logs)
    assert printed.count("Going on with execution.micro_batch=2.") == 1
    assert worst_error(last_state("run"), last_state(roomy.run)) < 1e-4


@pytest.mark.slow
def test_two_hosts_without_restarts_end_soon_and_show_the_cause(photos):
    Path("gate").touch()
    with TwoHosts(["train", photos, *as_arguments(TINY_VIT | HELD_BACK), "-o", "run"], restarts=0) as hosts:
        ranks = hosts.kill_rank_1_after_a_checkpoint()
        assert 0 not in hosts.exit_codes(30)
        victim, survivor = sorted((log.read_text() for log in hosts.logs), key=lambda text: "SIGKILL" not in text)
    assert "SIGKILL" in victim.partition("Root Cause")[2]
    assert "Another rank has gone" in survivor
    assert not any(map(is_running, ranks))


def test_hosts_that_differ_or_share_no_folder_are_refused(photos):
    differences = {
        "differ in seed": {"seed": 1},
        "differ in the images": {"data.train": photos / "val"},
        "Rank 1 cannot see": {"output": "elsewhere"},
    }
    settings = TINY_VIT | {"output": "run"}
    said = on_ranks(2, {sign: partial(as_two_hosts, photos, settings, other) for sign, other in differences.items()})
    assert {sign: message for sign, message in said.items() if sign not in message} == {}
    assert list(Path("run").iterdir()) == []


@pytest.mark.parametrize("fate", ["os._exit(9)", "os.kill(os.getpid(), signal.SIGSTOP)"], ids=["dead", "frozen"])
def test_a_rank_that_is_stuck_ends_when_another_has_gone(tmp_path, fate):
    program = f"""
import datetime, os, signal, time, torch.distributed as dist
from parfocal.core.system.processes import die_with_parent
from parfocal.distributed import heartbeat
heartbeat._SECONDS_TO_END_BY_ITSELF = 0.1
if rank := int(os.fork() == 0):
    die_with_parent()
dist.init_process_group("gloo", store=dist.FileStore({str(tmp_path / "store")!r}, 2), rank=rank, world_size=2)
with heartbeat.heartbeat(dist.new_group(timeout=datetime.timedelta(seconds=2))):
    dist.barrier()
    {fate} if rank else time.sleep(600)
"""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, "Another rank has gone" in ended.stderr) == (1, True)
