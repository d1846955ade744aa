import multiprocessing
import os
import select
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from geoalloc import machine
from geoalloc.errors import UserError
from geoalloc.geometry.dimension import twonn
from geoalloc.geometry.pool import geometry_pool
from geoalloc.geometry.work import cloud_work
from tests.geometry.gpt2 import kept_clouds

WAIT = 120  # seconds


@pytest.fixture(params=[1, 2])
def cores(request, monkeypatch):
    """The core count is faked, so that both kinds of pool run on any machine."""
    monkeypatch.setattr(machine, "cores", lambda: request.param)
    return request.param


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def workers():
    children = psutil.Process().children()
    return [c.pid for c in children if running(c.pid) and "LokyProcess" in " ".join(c.cmdline())]


@pytest.mark.slow
def test_results_and_errors_are_the_same_on_any_number_of_cores(cores):
    z, h = kept_clouds(11)
    with geometry_pool() as pool:
        work, refused = pool.submit(cloud_work, z, h), pool.submit(twonn, z[:1])
        assert work.result(WAIT) == cloud_work(z, h)
        assert isinstance(refused.exception(WAIT), UserError)
        assert len(workers()) == (cores if cores > 1 else 0)
        assert (pool.submit(os.getpid).result(WAIT) == os.getpid()) == (cores == 1)
    assert not workers()


@pytest.mark.slow
def test_tasks_get_one_blas_thread_and_the_caller_keeps_its_own(cores, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    with threadpool_limits(2, "blas"):  # a test worker starts with one
        with geometry_pool() as pool:
            in_task = pool.submit(lambda: np.ones(1) and threadpool_info()).result(WAIT)
        afterwards = threadpool_info()
    for libraries, threads in ((in_task, 1), (afterwards, 2)):
        assert {each["num_threads"] for each in libraries if each["user_api"] == "blas"} == {
            threads
        }


@pytest.mark.slow
@pytest.mark.parametrize("cores", [2], indirect=True)
@pytest.mark.parametrize("error", [UserError, KeyboardInterrupt])
def test_an_error_drops_pending_work_and_ends_the_workers(cores, error):
    with pytest.raises(error), geometry_pool() as pool:
        pool.submit(os.getpid).result(WAIT)
        futures = [pool.submit(lambda _: time.sleep(600), np.ones(10**5)) for _ in range(20)]
        assert futures[-1].cancel()
        raise error
    assert all(future.done() for future in futures)
    assert not workers()


@pytest.mark.slow
@pytest.mark.parametrize("cores", [2], indirect=True)
def test_an_error_spares_the_callers_other_processes(cores):
    own = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(600,), daemon=True)
    with geometry_pool() as outer:
        outer.submit(os.getpid).result(WAIT)
        with pytest.raises(UserError), geometry_pool() as inner:
            inner.submit(os.getpid).result(WAIT)
            own.start()
            raise UserError
        assert outer.submit(os.getpid).result(WAIT) in workers() and len(workers()) == 2
    own.kill()
    own.join(WAIT)
    assert own.exitcode == -signal.SIGKILL


@pytest.mark.slow
def test_workers_need_no_main_guard_or_torch_and_die_with_a_killed_parent(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import sys, time\n"
        "from geoalloc import machine\n"
        "from geoalloc.geometry.pool import geometry_pool\n"
        "machine.cores = lambda: 2\n"
        "with geometry_pool() as pool:\n"
        "    print(pool.submit(lambda: __import__('ot') and 'torch' in sys.modules).result(60))\n"
        "    pool.submit(time.sleep, 600).result(600)\n"
    )
    with subprocess.Popen([sys.executable, "-u", script], stdout=subprocess.PIPE) as parent:
        try:
            assert select.select([parent.stdout], [], [], WAIT)[0]
            imported_torch = parent.stdout.readline().strip()
            children = [child.pid for child in psutil.Process(parent.pid).children()]
        finally:
            parent.kill()
    assert imported_torch == b"False"
    assert len(children) >= 2
    deadline = time.monotonic() + WAIT
    while any(map(running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(running, children))
