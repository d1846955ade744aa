"""Run checks against a deadline, and keep a report of them that holds no secrets."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

PASSED, FAILED, LATE, NOT_RUN = "passed", "FAILED", "out of time", "not run"
KEPT_AT_EACH_END = 15_000  # characters of a check's output


@dataclass
class Check:
    name: str
    command: list[str]
    proof: str = ""  # a pattern that its output must hold, where a status of 0 proves too little
    status: str = NOT_RUN
    seconds: float = 0
    output: str = ""


def without_secrets(text):
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search("TOKEN|KEY|SECRET|PASSW|CREDENTIAL", name.upper()):
            text = text.replace(value, f"<{name}>")
    text = re.sub(r"://[^/\s]*@", "://<credentials>@", text)
    text = re.sub(r"\b(hf_[A-Za-z]{30,}|wandb_v1_\w+)", "<token>", text)
    home = str(Path.home())
    return text if home == "/" else re.sub(rf"{re.escape(home)}\b", "~", text)


def shortened(text):
    if len(text) <= 2 * KEPT_AT_EACH_END:
        return text
    return f"{text[:KEPT_AT_EACH_END]}\n[...]\n{text[-KEPT_AT_EACH_END:]}"


class Session:
    """The report is rewritten after each check, so that it survives a crash of the machine."""

    def __init__(self, checks, seconds, report, env=None):
        self.checks, self.seconds, self.report, self.env = checks, seconds, report, env
        self.deadline = time.monotonic() + seconds
        self.heading = f"geoalloc machine check, {time.strftime('%Y-%m-%d %H:%M %Z')}"
        self.writing = threading.Lock()
        self.write()

    def stop(self, *_):
        self.deadline = 0

    def run(self, check, share):
        """Give it at most this share of the whole time, so that a hang leaves time for others."""
        started = time.monotonic()
        if started >= self.deadline:
            return
        with tempfile.TemporaryFile() as file:
            code = self._supervise(check.command, file, started + share * self.seconds)
            file.seek(0)
            output = file.read().decode(errors="replace")
        check.output = shortened(without_secrets(output))
        check.seconds = time.monotonic() - started
        if code is None:
            check.status = LATE
        else:
            check.status = PASSED if code == 0 and re.search(check.proof, output) else FAILED
            check.output += f"\nExit status {code}." * bool(code)
        with self.writing:
            self.write()
            with contextlib.suppress(OSError):  # the terminal may be gone
                print(summary_line(check), flush=True)

    def _supervise(self, command, file, limit):
        """The exit status, or None if time ran out."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, env=self.env, start_new_session=True, **streams)
        while process.poll() is None and time.monotonic() < min(limit, self.deadline):
            time.sleep(0.05)
        code = process.poll()
        # An interrupt comes first, since its traceback shows where a check hangs.
        for number in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(5)
        return code

    def write(self):
        parts = [self.heading, "\n".join(map(summary_line, self.checks))]
        for check in self.checks:
            if check.status != NOT_RUN:
                command = without_secrets(shlex.join(check.command))
                parts.append(f"==== {check.name}: {check.status}\n$ {command}\n{check.output}")
        self.report.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def summary_line(check):
    return f"{check.status:<12}{check.seconds:4.0f} s  {check.name}"
