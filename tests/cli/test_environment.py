"""launch/install.sh with the real venv and pip. Empty wheels stand in for geoalloc and torch's
builds, and a script for nvidia-smi."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.launching.test_cluster import stand_in

CHECKOUT = Path(__file__).parents[2]
BASE_PYTHON = str(Path(sys.executable).resolve())

PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[tool.geoalloc]
needs = ["torch>=2.11"]
"""
BACKEND = """
import os, shutil
def build_editable(folder, *_, **__):
    return os.path.basename(shutil.copy("geoalloc-1-py3-none-any.whl", folder))
"""


def wheel(folder, name, version, cuda=None, needs=""):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}/version.py", f"cuda = {cuda!r}")
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        archive.writestr(f"{info}/METADATA", about + (needs and f"Requires-Dist: {needs}\n"))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    (folder / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
    return path


def nvidia_smi(folder, driver, capabilities="8.6"):
    cards = f'for card in {capabilities}; do case "$1" in'
    answers = f"*driver_version) echo {driver};; *compute_cap) echo $card;; esac; done"
    return stand_in(folder / "bin", "nvidia-smi", f"{cards} {answers}")


def torch_in(venv):
    return [path.stem.partition("-")[2] for path in venv.glob("lib/*/site-packages/torch-*")]


def own_environment(folder, version, cuda):
    """One without pip, as uv makes it."""
    subprocess.run([BASE_PYTHON, "-m", "venv", "--without-pip", folder], check=True)
    with zipfile.ZipFile(wheel(folder / "wheel", "torch", version, cuda)) as archive:
        archive.extractall(next(folder.glob("lib/*/site-packages")))


@pytest.fixture
def install(tmp_path):
    """Sources environment.sh in a checkout at `tmp_path`, on a machine with this driver."""
    shutil.copytree(CHECKOUT / "launch", tmp_path / "launch")
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "backend.py").write_text(BACKEND)
    (tmp_path / "constraints.txt").write_text("torch==2.13.0\n")
    wheel(tmp_path, "geoalloc", "1", needs="torch>=2.11")
    wheel(tmp_path / "index/default/torch", "torch", "2.13.0", "13.0")
    wheel(tmp_path / "index/cu126/torch", "torch", "2.13.0+cu126", "12.6")
    subprocess.run([BASE_PYTHON, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)

    def run(driver, **variables):
        env = {
            **nvidia_smi(tmp_path, driver),
            "HOME": str(tmp_path),
            "PYTHON": str(tmp_path / "bare/bin/python"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_INDEX_URL": (tmp_path / "index/default").as_uri(),
            "TORCH_INDEX": (tmp_path / "index").as_uri(),
            **variables,
        }
        script = ["bash", "-euc", "source launch/environment.sh; command -v python"]
        return subprocess.run(script, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("driver", "cards", "build"),
    [
        ("580.65.06", "8.6", "default"),
        ("610.12", "9.0 9.0", "default"),
        ("575.57.08", "8.6", "cu126"),
        ("525.60.13", "8.0", "cu126"),
        ("580.65.06", "8.6 7.0", "cu126"),
        ("570.133.07", "12.0", "cu129"),
        ("580.65.06", "12.0", "default"),
        ("535.183.01", "'[N/A]'", "cu126"),
    ],
)
def test_the_build_suits_the_driver_and_the_cards(tmp_path, driver, cards, build):
    env = nvidia_smi(tmp_path, driver, cards)
    assert subprocess.check_output(CHECKOUT / "launch/torch_build.sh", env=env, text=True) == (
        f"{build}\n"
    )


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [("echo 470.256.02", 1, "needs 525 or newer"), ("echo No NVML; exit 9", 0, "No NVML")],
)
def test_a_driver_that_runs_no_build_is_named(tmp_path, script, status, message):
    env = stand_in(tmp_path, "nvidia-smi", script)
    process = subprocess.run(CHECKOUT / "launch/torch_build.sh", env=env, capture_output=True)
    assert (process.returncode, process.stdout) == (status, b"")
    assert message in process.stderr.decode()


def test_a_wrong_python_is_named_and_leaves_nothing(install, tmp_path):
    stand_in(tmp_path / "bin", "old", 'test "$1" = --version && echo Python 3.10.12')
    for python, message in (("old", "old is Python 3.10.12"), ("absent", "There is no absent")):
        process = install("580.1", PYTHON=python)
        assert process.returncode == 1
        assert message in process.stderr
        assert not (tmp_path / ".venv").exists()


@pytest.mark.slow
def test_no_failed_install_blocks_the_next_and_an_old_driver_gets_its_build(install, tmp_path):
    venv = tmp_path / ".venv"
    (venv / "bin").mkdir(parents=True)  # as a Python without ensurepip leaves it
    (venv / "pyvenv.cfg").touch()
    failed = install("535.1", TORCH_INDEX=(tmp_path / "absent").as_uri())
    assert failed.returncode != 0
    assert not venv.exists()

    process = install("535.1")
    assert process.stdout == f"{venv}/bin/python\n", process.stderr
    assert torch_in(venv) == ["2.13.0+cu126"]
    assert install("535.1").stderr == ""


@pytest.mark.slow
@pytest.mark.network
def test_debian_12s_pip_installs_from_an_index_like_pytorchs(install, tmp_path):
    def fetch_pip(version, folder):
        command = ["-m", "pip", "download", "--quiet", "--dest", folder, f"pip=={version}"]
        subprocess.run([sys.executable, *command], check=True)
        (path,) = folder.glob("*.whl")
        (folder / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
        return path

    old, venv = fetch_pip("23.0.1", tmp_path / "old"), tmp_path / ".venv"
    fetch_pip("23.3", tmp_path / "index/default/pip")  # the oldest that the script accepts
    subprocess.run([BASE_PYTHON, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run([venv / "bin/python", old / "pip", "install", "--no-index", old], check=True)
    # That index serves metadata beside each wheel, where an old pip takes _ and - for two names.
    index = tmp_path / "index/cu126"
    wheel(index / "torch", "torch", "2.13.0+cu126", "12.6", needs="typing-extensions")
    path = wheel(index / "typing-extensions", "typing_extensions", "4")
    with zipfile.ZipFile(path) as archive:
        Path(f"{path}.metadata").write_bytes(archive.read("typing_extensions-4.dist-info/METADATA"))
    link = f'<a href="{path.name}" data-dist-info-metadata="true">{path.name}</a>'
    path.with_name("index.html").write_text(link)

    process = install("550.54.15")
    assert process.returncode == 0, process.stderr
    assert torch_in(venv) == ["2.13.0+cu126"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "cuda", "in_venv"),
    [(".venv", "12.8", ["2.11.0+own"]), ("active", "12.8", []), ("active", None, ["2.13.0"])],
)
def test_the_users_torch_is_kept_and_used_if_it_fits(install, tmp_path, folder, cuda, in_venv):
    own_environment(tmp_path / folder, "2.11.0+own", cuda)
    process = install(
        "580.1", PYTHON="", PATH=f"{tmp_path / folder}/bin:{tmp_path}/bin:/usr/bin:/bin"
    )
    assert process.returncode == 0, process.stderr
    assert torch_in(tmp_path / folder) == ["2.11.0+own"]
    assert torch_in(tmp_path / ".venv") == in_venv
    seen = [tmp_path / ".venv/bin/python", "-c", "from torch.version import cuda; print(cuda)"]
    assert subprocess.check_output(seen, text=True).strip() == (cuda or "13.0")


@pytest.mark.slow
def test_too_old_a_torch_in_the_venv_is_refused_and_kept(install, tmp_path):
    own_environment(tmp_path / ".venv", "2.9.1", "12.8")
    process = install("580.1")
    assert process.returncode == 1
    assert "holds torch 2.9.1, and geoalloc needs 2.11" in process.stderr
    assert torch_in(tmp_path / ".venv") == ["2.9.1"]
