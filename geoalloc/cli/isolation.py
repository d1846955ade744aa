"""Run a job in a fresh process, so that its memory, compiled code and crashes stay its own."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from geoalloc.system.errors import Stopped, UserError
from geoalloc.system.logs import current_log_file, log_failure, log_to_file, log_to_terminal
from geoalloc.system.machine import (
    STOP_SIGNALS,
    collect_garbage_rarely,
    exit_with_parent,
    is_leader,
)
from geoalloc.system.store import T

log = logging.getLogger("geoalloc.cli.isolation")  # __name__ is __main__ in the worker

# Lightning would take these, left by an outer launcher, to mean that the ranks already exist.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE")


def run_isolated(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` in a new process, which gets the inputs as they were resolved here.

    A stop signal is passed on. Once the worker has saved and left, `Stopped` is raised.
    """
    with tempfile.TemporaryDirectory(prefix="geoalloc-") as scratch:
        Path(scratch, "request").write_bytes(cloudpickle.dumps((function, arguments)))
        worker = ["-m", __name__, scratch, current_log_file() or os.devnull, str(os.getpid())]
        code, signals = _supervise([sys.executable, *worker])
        replies = [pickle.loads(path.read_bytes()) for path in sorted(Path(scratch).glob("reply*"))]
    failure = next((reply["error"] for reply in replies if "error" in reply), None)
    if signals:
        if failure:
            log.error("Error while stopping: %s", failure)
        for number in dict.fromkeys(signals):
            # submitit requeues from its handler, which must wait until the checkpoint is safe.
            if callable(handler := signal.getsignal(number)):
                handler(number, None)
        raise Stopped(signals[0])
    if failure:
        raise UserError(failure)
    for number in STOP_SIGNALS:
        if code in (-number, 128 + number):
            raise Stopped(number)
    if code == -signal.SIGKILL:
        raise UserError(
            "The job was killed (SIGKILL), most likely for using too much host memory. Give it "
            "more, or on a CPU lower train.microbatch, and run the command again."
        )
    if code != 0 or not replies:
        raise UserError(f"The job's process ended with status {code}.")
    return replies[0]["value"]


def _supervise(command: list[str]) -> tuple[int, list[int]]:
    """The command's exit status, and the stop signals that were passed on to it."""
    received: list[int] = []
    worker: subprocess.Popen[bytes] | None = None

    def relay(number: int, frame: Any) -> None:
        impatient = number == signal.SIGINT and number in received
        received.append(number)
        if worker is not None:
            worker.send_signal(signal.SIGKILL if impatient else number)

    previous = {number: signal.signal(number, relay) for number in STOP_SIGNALS}
    try:
        environment = {k: v for k, v in os.environ.items() if k not in _RANK_VARIABLES}
        worker = subprocess.Popen(command, env=environment)
        if received:
            worker.terminate()
        return worker.wait(), received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _work(scratch: str, log_file: str, parent: str) -> int:
    exit_with_parent(int(parent) if is_leader() else os.getppid())
    collect_garbage_rarely()
    log_to_terminal()
    if not is_leader():
        logging.getLogger("geoalloc").setLevel(logging.ERROR)
    reply = Path(scratch, f"reply-{os.environ.get('LOCAL_RANK', 0)}")
    with log_to_file(Path(log_file)):
        try:
            function, arguments = pickle.loads(Path(scratch, "request").read_bytes())
            value = function(*arguments)
        except (KeyboardInterrupt, Stopped) as stop:
            # Lightning kills the first rank, saving or not, if another exits with a failure.
            return int(getattr(stop, "code", 128 + signal.SIGINT)) if is_leader() else 0
        except Exception as error:
            reply.write_bytes(pickle.dumps({"error": log_failure(error)}))
            return 1
    reply.write_bytes(pickle.dumps({"value": value}))
    return 0


if __name__ == "__main__":
    sys.exit(_work(*sys.argv[1:]))
