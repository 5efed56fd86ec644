"""Builds by several processes, some of which are killed."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import fsspec
import pytest
from absl import flags

from textmix.cache.build import beam
from textmix.runtime import settings

pytestmark = pytest.mark.slow

# The process that first comes to a marked line writes its id, and waits there to be killed.
TASKS = """
import os, time
import textmix
from textmix import preprocessors

@preprocessors.map_python
def noise(line, rng):
    if line == "5 0" and os.path.exists("hold"):
        os.rename("hold", f"held-{os.getpid()}")
        time.sleep(600)
    open(f"ran-{os.getpid()}", "w").close()
    return {"targets": f"{line} {rng.integers(1000)}"}

for name in ("t", "u"):
    textmix.TaskRegistry.add(
        name,
        textmix.TextLineDataSource({"train": f"data/{name}*"}),
        {"targets": textmix.Feature(textmix.ByteVocabulary())},
        [noise, preprocessors.tokenize, textmix.CacheDatasetPlaceholder()],
    )
"""
BUILD = ["-m", "textmix", "cache", "--module_import=my_tasks"]


@pytest.fixture
def local_build(tmp_path, python):
    """Writes the tasks and their files, and returns what a build on one machine gives."""
    (tmp_path / "my_tasks.py").write_text(TASKS)
    (tmp_path / "data").mkdir()
    for number in range(16):
        lines = "".join(f"{number} {line}\n" for line in range(3000 if number in (0, 12) else 20))
        (tmp_path / f"data/{'tu'[number >= 12]}{number:02d}").write_text(lines)
    python(*BUILD, "--output_cache_dir=local")
    for path in tmp_path.glob("ran-*"):
        path.unlink()
    return splits_in(tmp_path / "local")


def splits_in(cache):
    """A shard is named after its content, so equal manifests mean equal examples."""
    return [json.loads((cache / name / "manifest.json").read_text())["splits"] for name in "tu"]


@pytest.fixture
def start(tmp_path):
    """Returns a function that starts Python in the background, until the test ends."""
    with contextlib.ExitStack() as stack:

        def run(*arguments):
            path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
            environment = os.environ | {"PYTHONPATH": path}
            process = subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield run


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def kill_the_held_one(tmp_path, processes):
    (mark,) = wait_for(lambda: list(tmp_path.glob("held-*")))
    (held,) = (process for process in processes if mark.name == f"held-{process.pid}")
    held.send_signal(signal.SIGKILL)


def test_an_array_of_8_loses_a_task_and_a_plain_build_finishes(
    tmp_path, python, start, local_build
):
    (tmp_path / "hold").touch()
    array = [start(*BUILD, "--output_cache_dir=cache", f"--job={i}/8") for i in range(8)]
    kill_the_held_one(tmp_path, array)
    assert sorted(process.wait() for process in array) == [-signal.SIGKILL] + [0] * 7
    assert not list(tmp_path.glob("cache/*/manifest.json"))

    left = 16 - len(list(tmp_path.glob("cache/*/jobs/*.json")))
    printed = python(*BUILD, "--output_cache_dir=cache").stdout
    assert (
        left in (1, 2) and f"Built {left} job" in printed and f"reused {16 - left} jobs" in printed
    )
    assert splits_in(tmp_path / "cache") == local_build
    assert not list(tmp_path.glob("cache/*/.*.partial"))


def test_dask_loses_one_of_two_workers_and_finishes(tmp_path, start, local_build):
    pytest.importorskip("apache_beam")
    pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    loopback = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    start("-m", "dask", "scheduler", f"--port={port}", *loopback)
    alone = ["--nthreads=1", "--no-nanny", f"--local-directory={tmp_path / 'dask'}"]
    workers = [start("-m", "dask", "worker", address, *alone, *loopback) for _ in range(2)]

    (tmp_path / "hold").touch()
    options = f"--pipeline_options=--runner=DaskRunner,--dask_client_address={address}"
    launcher = start(*BUILD, "--output_cache_dir=cache", options)
    wait_for(lambda: all((tmp_path / f"ran-{worker.pid}").exists() for worker in workers))
    kill_the_held_one(tmp_path, workers)
    assert launcher.wait(300) == 0
    assert splits_in(tmp_path / "cache") == local_build


def test_beam_on_several_processes_writes_the_same_shards(tmp_path, python, local_build):
    pytest.importorskip("apache_beam")
    options = "--runner=FnApiRunner,--direct_running_mode=multi_processing,--direct_num_workers=2"
    python(*BUILD, "--output_cache_dir=cache", f"--pipeline_options={options}")
    assert splits_in(tmp_path / "cache") == local_build


def test_beams_workers_get_the_settings_and_use_their_own_credentials(monkeypatch):
    launchers = {
        "key": "SECRET-1",
        "client_kwargs": {"aws_session_token": "SECRET-2", "region_name": "north"},
        "endpoint_url": "http://me:SECRET-3@127.0.0.1:9",
    }
    monkeypatch.setitem(fsspec.config.conf, "s3", launchers)
    monkeypatch.setitem(fsspec.config.conf, "https", {"headers": {"Authorization": "SECRET-4"}})
    monkeypatch.setenv("TFDS_API_KEY", "SECRET-5")
    values = flags.FlagValues()
    flags.DEFINE_string("hf_token", "SECRET-6", "", flag_values=values)
    flags.DEFINE_string("eos_token", "an-ending", "", flag_values=values)
    values.mark_as_parsed()
    monkeypatch.setattr(flags, "FLAGS", values)

    worker = beam._Worker({}, [])
    sent = settings.dumps(worker.run)
    assert b"SECRET" not in sent and b"an-ending" in sent
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "the worker's"})
    worker._settings.apply()
    assert fsspec.config.conf["s3"] == {
        "key": "the worker's",
        "client_kwargs": {"region_name": "north"},
        "endpoint_url": "http://127.0.0.1:9",
    }
