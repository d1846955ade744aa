"""Processes for geometry. Threads would not do, since ripser holds the GIL."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from geoalloc import machine

_WORKER_ENVIRONMENT = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "BLIS")},
    "VECLIB_MAXIMUM_THREADS": "1",
    # POT otherwise imports every array library that is installed.
    **{f"POT_BACKEND_DISABLE_{name}": "1" for name in ("PYTORCH", "JAX", "CUPY", "TENSORFLOW")},
}


class _InProcess(Executor):
    """Runs each task as it is submitted, on one BLAS thread like a worker."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            with threadpool_limits(1, user_api="blas"):
                future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all
    machine.exit_with_parent(parent)


@contextmanager
def geometry_pool() -> Iterator[Executor]:
    """An executor with one single-threaded process for each of the job's cores.

    No worker outlives the block or this process. An exception in the block drops pending work.
    """
    workers = machine.cores()
    if workers == 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield _InProcess()
        return

    from joblib.externals.loky import ProcessPoolExecutor

    earlier = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(
        workers, initializer=_start_worker, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
    )
    try:
        yield pool
        pool.shutdown()
    except BaseException:
        # loky's own kill_workers=True dies on a cancelled future, and leaves the workers running.
        for child in set(multiprocessing.active_children()) - earlier:
            if child.name.startswith("LokyProcess"):
                child.terminate()
        pool.shutdown()
        raise
