"""A decoder crash or timeout affects only one call."""

import multiprocessing
import os
import sys
import time

import numpy as np
import pytest

from glasswork import Settings
from pipeline.executors import launch
from pipeline.sources import decoding
from pipeline.sources.decoder_pool import DecoderCrashError, DecoderPool
from pipeline.stages.ingest import ingest_batch


def test_pool_recovers_from_a_crash_a_timeout_and_an_exception():
    pool = DecoderPool()
    with pytest.raises(DecoderCrashError, match="crashed"):
        pool.run_function(30, os._exit, 3)
    with pytest.raises(DecoderCrashError, match=r"timed out after 0\.1 s"):
        pool.run_function(0.1, time.sleep, 30)
    with pytest.raises(ValueError, match="invalid literal"):
        pool.run_function(30, int, "x")
    np.testing.assert_array_equal(pool.run_function(30, np.arange, 10**6), np.arange(10**6))


def decode_or_crash(data, name):
    """Decode `data`, or exit the process if the file is named crash.dng."""
    if name.endswith("crash.dng"):
        os._exit(139)
    return decoding.decode(data, name)


def test_decoder_crash_skips_one_file_and_is_not_cached(corpus, tmp_path, monkeypatch):
    (photo_directory := tmp_path / "indoor").mkdir()
    for name, original in zip(("crash.dng", "fine.dng"), sorted(corpus.glob("indoor/*.dng")), strict=False):
        (photo_directory / name).write_bytes(original.read_bytes())
    request = launch.create_source_request([str(photo_directory)], str(tmp_path / "out"), Settings())
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "decode", decode_or_crash)
        crashed_result, valid_result = ingest_batch(request.job, list(request.files))
    assert "the decoder crashed" in crashed_result.decoded.reason and valid_result.decoded.facts
    assert all(file.decoded.facts for file in ingest_batch(request.job, list(request.files)))


def test_forked_process_starts_its_own_worker_and_shutdown_kills_workers():
    pool = DecoderPool()
    worker_pid = pool.run_function(60, os.getpid)
    forked_process = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(pool.run_function(60, os.getpid) == worker_pid)
    )
    forked_process.start()
    forked_process.join()
    assert forked_process.exitcode == 0 and pool.run_function(60, os.getpid) == worker_pid
    pool.shutdown()
    assert not os.path.exists(f"/proc/{worker_pid}")
