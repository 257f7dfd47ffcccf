import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from npusim import NpusimError
from npusim.explore import sweep, workers
from npusim.explore.evaluate import evaluate
from npusim.explore.suite import Suite
from tests.guides import ROOT

VARY = {"cores": "0..7", "dram.bytes_per_second": "1GB..10GB:+1GB"}
FIXED = {"shapes": {"rows": 64}}


@pytest.fixture(scope="module")
def alone(model):
    return sweep(model, VARY, jobs=1, **FIXED)


def test_processes_give_the_same_rows(model, alone):
    assert sweep(model, VARY, jobs=2, **FIXED).rows == alone.rows


@pytest.mark.skipif(os.name != "posix", reason="only there does a worker see that its parent is gone")
def test_a_killed_command_leaves_its_rows_and_no_workers(model, tmp_path):
    path = tmp_path / "out.csv"
    line = [sys.executable, "-m", "npusim", "sweep", model, "--shape=rows=8", "--vary=launch_cycles=1..9999"]
    with subprocess.Popen([*line, "--jobs=2", "-o", path], cwd=ROOT, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not (path.exists() and ",ok," in path.read_text()):
            time.sleep(0.05)
        process.kill()
        process.communicate(timeout=60)  # the pipe stays open for as long as any worker lives
    assert process.returncode == -signal.SIGKILL and ",ok," in path.read_text()


def test_a_cluster_gives_the_same_rows_when_a_worker_is_killed_midway(model, alone):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "n_workers": 2}
    with distributed.LocalCluster(**local) as cluster:
        nanny, busy = cluster.workers[0], []

        def kill_once(done, total):
            if done and not busy:
                busy.append(len(cluster.scheduler.workers[nanny.worker_address].processing))
                os.kill(nanny.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

        result = sweep(model, VARY, scheduler=cluster.scheduler_address, progress=kill_once, **FIXED)
    assert busy[0] > 0
    assert result.rows == alone.rows


def test_a_worker_with_another_model_stops_the_sweep(model, tmp_path):
    (copy := tmp_path / "model.onnx").write_bytes(model.read_bytes())
    setups = sweep(copy, {"cores": 1}, **FIXED).suite.setups
    elsewhere = {name: replace(setup, nonce="on another machine") for name, setup in setups.items()}
    copy.write_bytes(model.read_bytes().replace(b"second", b"latter"))
    with pytest.raises(NpusimError, match="the same files"):
        evaluate(Suite(elsewhere), {0: {"cores": 1}})


def test_a_scheduler_that_does_not_answer_is_named(model, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(NpusimError, match="no Dask scheduler answers at tcp://127"):
            sweep(model, VARY, scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}", **FIXED)


def test_without_dask_the_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(NpusimError, match=r"\[dask\]"):
        sweep(model, VARY, scheduler="unused", **FIXED)
