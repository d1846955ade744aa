"""Processes for geometry. Threads would not do, since ripser holds the GIL."""

import os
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


@contextmanager
def geometry_pool() -> Iterator[Executor]:
    """An executor with one single-threaded process for each of the job's cores.

    No worker outlives the block or this process. An exception in the block drops pending work.
    """
    workers = machine.cores()
    if workers == 1:
        yield _InProcess()
        return

    from joblib.externals.loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        workers,
        initializer=machine.exit_with_parent,
        initargs=(os.getpid(),),
        env=_WORKER_ENVIRONMENT,
    )
    try:
        yield pool
        pool.shutdown()
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
