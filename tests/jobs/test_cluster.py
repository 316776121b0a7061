"""A real scheduler and real workers give what one process gives."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing

import pytest

import narrowgauge
from narrowgauge.measure.open_axes import PROBED
from tests.calibrate.support import calibrated, write
from tests.jobs.support import faulty, findings, of_candidates, record_runs
from tests.support import needs
from tests.support.cluster import LoopbackCluster
from tests.support.command import run_json


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """With one worker that lasts; tests add the second."""
    needs.module("distributed")
    with closing(LoopbackCluster(tmp_path_factory.mktemp("cluster"))) as started:
        started.add_workers({})
        yield started


@pytest.fixture
def second_worker(cluster):
    started = []
    yield lambda **variables: started.extend(cluster.add_workers(variables)) or started[0]
    for worker in started:
        if worker.poll() is None:
            worker.kill()
            worker.wait()


def statistics_in(folder):
    (entry,) = folder.glob("statistics-*.entry")
    return entry.read_bytes()


def test_two_workers_give_the_same_bits_also_when_one_is_killed(
    cluster, second_worker, model, data, tmp_path, monkeypatch
):
    worker, calls = second_worker(), []
    assert cluster.listening() == {"127.0.0.1"}

    def right(outputs, label):
        calls.append(label)
        if len(calls) == kill_at:
            worker.kill()
        return outputs["y"].argmax() == label

    def calibrate(name, **options):
        calls.clear()
        options |= {"metric": ["top1", right], "threshold": 3, "run_dir": tmp_path / name}
        return findings(calibrated(model, data, **options)), statistics_in(tmp_path / name)

    kill_at, runs = None, record_runs(monkeypatch)
    alone, runs_alone, calls_alone = calibrate("alone"), len(runs), len(calls)
    for name, kill_at in (("both", None), ("killed", calls_alone - 220)):  # noqa: B007
        runs.clear()
        assert calibrate(name, scheduler=cluster.address) == alone
        assert len(runs) < runs_alone / 10
        controls, batch_probe = 2, PROBED + 1
        assert len(of_candidates(runs)) <= (controls + batch_probe) * len(set(of_candidates(runs)))
    assert worker.wait() == -9


def test_a_worker_with_other_integer_results_is_left_out(cluster, second_worker, model, data):
    second_worker(**faulty("differ::integer"))
    result = calibrated(model, data, threshold=3, scheduler=cluster.address, run_dir=False)
    (note,) = (each for each in result.notes if "worker" in each)
    assert "is left out. It gives different results from this machine" in note
    assert findings(result) == findings(calibrated(model, data, threshold=3, run_dir=False))


def test_evaluate_sends_external_weights(cluster, model, data, caplog, monkeypatch):
    write(model.parent, save_as_external_data=True, location="weights.bin")
    expected, runs = narrowgauge.evaluate(model, data), record_runs(monkeypatch)
    assert narrowgauge.evaluate(model, data, scheduler=cluster.address) == expected
    assert len(runs) == 1
    assert "worker" not in caplog.text


def test_over_tls_and_then_with_the_last_worker_lost(model, data, tmp_path):
    needs.module("distributed")
    openssl = shutil.which("openssl") or needs.lacking("openssl is not installed")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=narrowgauge"]
    words = [openssl, *request, "-keyout", key, "-out", certificate]
    subprocess.run(words, check=True, capture_output=True)
    own = {"key": str(key), "cert": str(certificate)}
    tls = {"ca-file": str(certificate), "scheduler": own, "worker": own, "client": own}
    comm = {"require-encryption": True, "default-scheme": "tls", "tls": tls}
    (tmp_path / "dask.yaml").write_text(json.dumps({"distributed": {"comm": comm}}))
    settings = {"DASK_CONFIG": str(tmp_path / "dask.yaml")}
    with closing(LoopbackCluster(tmp_path, "--protocol", "tls", **settings)) as cluster:
        (worker,) = cluster.add_workers({})
        assert cluster.address.startswith("tls://127.0.0.1:")
        (tmp_path / "metric.py").write_text(
            "import os\ncalls = []\ndef right(outputs, label):\n    calls.append(label)\n"
            f"    if len(calls) == 100: os.kill({worker.pid}, 9)\n"
            "    return outputs['y'].argmax() == label\n"
        )
        flags = "--metric", f"{tmp_path / 'metric.py'}:right", "--scheduler", cluster.address
        found = run_json("evaluate", model, "--data", data, *flags, env=os.environ | settings)
        assert worker.wait() == -9
    assert found["metrics"] == {"right": 100}


def test_an_address_where_no_scheduler_listens(model, data, monkeypatch):
    monkeypatch.setattr(needs.module("narrowgauge.execution.cluster"), "_SECONDS_TO_CONNECT", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(narrowgauge.OptionError, match="Cannot reach the Dask scheduler"):
            calibrated(model, data, scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}")


def test_without_dask_the_extra_is_named(model, data, monkeypatch):
    monkeypatch.delitem(sys.modules, "narrowgauge.execution.cluster", raising=False)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(narrowgauge.MissingExtraError, match=r"\[dask\]"):
        calibrated(model, data, scheduler="inproc://nothing")
