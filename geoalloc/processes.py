"""Calls in processes of their own, so that a job's memory, compiled code and crashes stay its own.

A command that trains imports torch and Lightning once, never touches CUDA, and forks for each call.
"""

import functools
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

import cloudpickle

from geoalloc.errors import Stopped, UserError
from geoalloc.logs import (
    current_log_file,
    log,
    log_failure,
    log_to_file,
    log_to_terminal,
    outlive_readers,
)
from geoalloc.machine import STOP_SIGNALS, collect_garbage_rarely, exit_with_parent, is_leader
from geoalloc.store import T
from geoalloc.user_code import has_used_torch

# None of these may start a thread, or CUDA.
_LIBRARIES = (
    "wandb",  # first, since its import searches all the modules that are loaded
    "joblib",
    "geoalloc.training.fit",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
)
# Lightning would take these, left by an outer launcher, to mean that the ranks already exist.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE")


@functools.cache
def preload() -> int | None:
    """Import what every job needs, and return torch's thread count, which a fork restores.

    None if other code has imported torch first. It may have started OpenMP's threads, and a fork
    would then wait for them for ever.
    """
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    if "torch" in sys.modules:
        return None
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # asks without starting CUDA
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for library in _LIBRARIES:
        import_module(library)
    return threads


def in_subprocess(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` in a new process. Its error is raised here, as a `UserError`."""
    codes: dict[int, int] = {}
    with tempfile.TemporaryDirectory(prefix="geoalloc-") as scratch:
        Path(scratch, "call").write_bytes(cloudpickle.dumps((function, arguments)))
        try:
            side_by_side([functools.partial(_start, scratch, preload())], 1, codes.__setitem__)
        except BaseException:
            for error in Path(scratch).glob("error-*"):
                log.error("Error while stopping: %s", error.read_text())
            raise
        for error in sorted(Path(scratch).glob("error-*")):
            raise UserError(error.read_text())
        if codes[0] or not Path(scratch, "value").exists():
            raise crash(codes[0])
        return cast(T, pickle.loads(Path(scratch, "value").read_bytes()))


def crash(code: int) -> UserError:
    if code == -signal.SIGKILL:
        return UserError(
            "The job was killed (SIGKILL), most likely for using too much host memory. Give "
            "it more, or on a CPU lower train.microbatch, and run the command again."
        )
    return UserError(f"The job's process ended with status {code}.")


def side_by_side(
    calls: Sequence[Callable[[], object]], at_once: int, on_exit: Callable[[int, int], object]
) -> None:
    """Fork for each call, `at_once` at a time. `on_exit` gets each one's index and exit code.

    A stop signal, to this process or to one of them, stops them all. Once they have saved and
    left, `Stopped` is raised. A second Ctrl-C kills them.
    """
    waiting = list(enumerate(calls))
    running: dict[int, BaseProcess] = {}
    received: list[int] = []

    def stop(number: int, _: object = None) -> None:
        impatient = number == signal.SIGINT and number in received
        received.append(number)
        for process in running.values():
            # Ctrl-C reaches them from the terminal too, and they would take ours for a second one.
            process.kill() if impatient else process.terminate()

    handlers = {number: signal.signal(number, stop) for number in STOP_SIGNALS}
    try:
        while running or (waiting and not received):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until a fork drops `stop`
            if waiting and not received and len(running) < at_once:
                index, call = waiting.pop(0)
                running[index] = _fork(call)
                if received:
                    running[index].terminate()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            time.sleep(0.02)
            for index, process in list(running.items()):
                if (code := process.exitcode) is not None:
                    del running[index]
                    number = -code if code < 0 else code - 128
                    if number in STOP_SIGNALS and not received:
                        stop(number)
                    if not received:
                        on_exit(index, code)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for number in dict.fromkeys(received):
        # submitit requeues from its handler, which must wait until the checkpoint is safe.
        if callable(handler := handlers[cast(signal.Signals, number)]):
            handler(number, None)
    if received:
        raise Stopped(received[0])


def _fork(call: Callable[[], object]) -> BaseProcess:
    def child(parent: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        exit_with_parent(parent)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's other threads stayed with the parent
        with suppress(OSError):
            sys.stdin = os.fdopen(0, closefd=False)  # for a debugger
        call()

    process = multiprocessing.get_context("fork").Process(target=child, args=(os.getpid(),))
    process.start()
    return process


def _start(scratch: str, threads: int | None) -> None:
    """In a fork: make the call, in a new Python if torch cannot be used in this one."""
    import numpy as np
    import torch

    # Under DDP, Lightning starts the other ranks by repeating this command line.
    sys.modules["__main__"] = sys.modules[__name__]
    sys.argv = [__file__, scratch, current_log_file() or os.devnull, str(os.getppid())]
    if threads is None or has_used_torch() or torch.cuda._is_in_bad_fork():
        os.execv(sys.executable, [sys.executable, "-m", __name__, *sys.argv[1:]])
    torch.set_num_threads(threads)
    torch.default_generator.seed()
    np.random.seed()  # noqa: NPY002
    sys.exit(_answer(scratch))


def _answer(scratch: str) -> int:
    """Make the call that `scratch` holds, leave its value or its error there, and return a code."""

    def unwind(number: int, _: object) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)  # a second would cut the cleaning up short
        raise Stopped(number)

    for number in STOP_SIGNALS:
        signal.signal(number, unwind)
    try:
        function, arguments = pickle.loads(Path(scratch, "call").read_bytes())
        value = function(*arguments)
    except Stopped as stop:
        # Lightning kills the first rank, saving or not, if another exits with a failure.
        return 128 + stop.signal if is_leader() else 0
    except Exception as error:
        Path(scratch, f"error-{os.environ.get('LOCAL_RANK', 0)}").write_text(log_failure(error))
        return 1
    if is_leader():
        Path(scratch, "value").write_bytes(pickle.dumps(value))
    return 0


if __name__ == "__main__":
    exit_with_parent(int(sys.argv[3]) if is_leader() else os.getppid())
    collect_garbage_rarely()
    outlive_readers()
    log_to_terminal()
    log.setLevel(logging.INFO if is_leader() else logging.ERROR)
    with log_to_file(Path(sys.argv[2])):
        sys.exit(_answer(sys.argv[1]))
