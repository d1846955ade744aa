"""Check that this machine can train, and write one file to attach to a bug report.

Arguments of the form KEY=VALUE are settings for every step and benchmark, such as
train.microbatch=2 for a small card.
"""

import argparse
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

CONF = Path(__file__).parents[2] / "conf"
RECIPES = sorted(path.stem for path in CONF.glob("recipe/*.yaml"))
SIZES = sorted(path.stem for path in CONF.glob("size/*.yaml"))
LARGE = [
    size for size in SIZES if "needs_gpu: false" not in (CONF / f"size/{size}.yaml").read_text()
]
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


class Runner:
    """Runs checks against a deadline, and keeps a report of them that holds no secrets.

    The report is rewritten after each check, so that it survives a crash of the machine.
    """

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


@dataclass
class Plan:
    machine: Check
    first: list[Check]  # these and the last have the card to themselves
    lanes: list[list[Check]]  # side by side, since compiling takes a core and leaves the card idle
    last: list[Check]

    @property
    def checks(self):
        return [self.machine, *chain(self.first, *self.lanes, self.last)]


def module(name, *arguments):
    return [sys.executable, "-u", "-m", name, *arguments]


def plan(sizes, device, root, settings=()):
    large = [size for size in LARGE if size in sizes]
    small = [size for size in sizes if size not in large]
    hardware = [f"trainer.accelerator={device}", "train.compile=true"]

    def at(size, *own):
        given = [f"size={size}", "train.microbatch=8", *hardware, *own, *settings]
        return list({each.partition("=")[0]: each for each in given}.values())

    def bench(name, size, *own):
        command = module("geoalloc.bench", f"root={root}", *at(size, *own))
        return Check(name, command, proof=r"(?s), compiled.*agrees with the plain one")

    def steps(sizes):
        # Uneven widths ask more of the compiled block. The last benchmark checks uniform ones.
        brief = ("allocation=cosine", "train.batch_size=16", "bench.seconds=0")
        return [
            bench(f"a compiled step: {size}, {recipe}", size, f"recipe={recipe}", *brief)
            for size in sizes
            for recipe in RECIPES
        ]

    def cuda_tests(name, chosen):
        options = ("-q", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda", "-k", chosen)
        return [Check(name, module("pytest", *options), r"\d+ passed")] * (device == "cuda")

    # A tokenizer learned on the spot needs no network, and the speed does not depend on it.
    text = ("data=sample", "size.tokenizer=bpe", "train.steps=20", "train.val_tokens=4096")
    least, most = (large or small)[0], (large or small)[-1]
    batch = ["train.batch_size=64"] * bool(large)
    timed = (*batch, "bench.seconds=10")
    contenders = ("--rounds=7", "--rules=", "--peers=stock eager")
    peers = module("tools.benchmarks.training", *contenders, *at(least, *text, *batch))
    compiling = [each for each in settings if each.startswith("train.compile=")]
    resume = module("tools.machine.kill_and_resume", *hardware, *compiling)
    return Plan(
        Check("the driver and torch", module("tools.machine.describe", device)),
        first=[Check(f"beside stock transformers: {least}", peers, proof=r"\| stock eager \|")],
        lanes=[
            steps(large[::-1]),  # the only lane that needs much memory
            cuda_tests("the CUDA tests", "not 440m"),
            [Check("a kill and resume", resume), *steps(small)],
        ],
        last=[
            bench(f"the largest microbatch: {most}", most, "train.microbatch=auto", *timed),
            *cuda_tests("the CUDA tests of memory: 440m", "440m") * ("440m" in sizes),
        ],
    )


def carry_out(planned, runner, lanes_at_once):
    runner.run(planned.machine, share=1 / 3)
    if planned.machine.status == FAILED:  # every other check would only repeat it
        print(planned.machine.output.partition("\ntorch: ")[2] or planned.machine.output)
        return
    for check in planned.first:
        runner.run(check, share=1 / 3)
    with ThreadPoolExecutor(lanes_at_once) as pool:
        list(pool.map(lambda lane: [runner.run(each, 2 / 3) for each in lane], planned.lanes))
    for check in planned.last:
        runner.run(check, share=1)


def parse():
    parser = argparse.ArgumentParser("launch/gpu_checks.sh", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=10, help="the time for all checks together (10)")
    add("--sizes", help=f"some of {','.join(SIZES)} (all, or tiny with --cpu)")
    add("--only", default="", metavar="TEXT", help="just the checks with this in their names")
    add("--cpu", action="store_true", help="check the CPU, without the CUDA tests")
    add("--out", type=Path, default="outputs/machine_check.txt", help="the report (%(default)s)")
    add("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_intermixed_args()
    every = ["tiny"] if options.cpu else SIZES
    options.sizes = options.sizes.split(",") if options.sizes else every
    if unknown := set(options.sizes) - set(SIZES):
        parser.error(f"there is no size {unknown.pop()!r}. Choose from {', '.join(SIZES)}.")
    if stray := [each for each in options.settings if "=" not in each]:
        parser.error(f"{stray[0]} is not of the form KEY=VALUE.")
    if not options.minutes > 0:
        parser.error("--minutes must be above 0.")
    return options


def check_machine(options, scratch):
    planned = plan(options.sizes, "cpu" if options.cpu else "cuda", scratch, options.settings)
    for group in (planned.first, *planned.lanes, planned.last):
        group[:] = [check for check in group if options.only.lower() in check.name.lower()]
    if len(planned.checks) == 1 and options.only not in planned.machine.name:
        raise SystemExit(f"No check has {options.only!r} in its name.")
    env = {**os.environ, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        runner = Runner(planned.checks, 60 * options.minutes, options.out, env)
    except OSError as error:
        raise SystemExit(f"Cannot write the report: {error}. Choose a file with --out.") from None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, runner.stop)
    print(f"{len(planned.checks)} checks, in at most {options.minutes:g} minutes.")
    carry_out(planned, runner, lanes_at_once=max(1, len(os.sched_getaffinity(0)) // 2))

    statuses = [check.status for check in planned.checks]
    print(f"{statuses.count(PASSED)} of {len(statuses)} passed. See {options.out.resolve()}")
    if set(statuses) - {PASSED, FAILED} and planned.machine.status != FAILED:
        print("Some did not end. Raise --minutes, or pick one with --only.")
    return set(statuses) == {PASSED}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="geoalloc-", ignore_cleanup_errors=True) as folder:
        sys.exit(0 if check_machine(parse(), folder) else 1)
