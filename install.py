"""Create .venv with the versions of the published run: python install.py [imaging] [cluster] [lab] [dev]

.venv/conda holds the conda-forge packages of environment.yml, and .venv is a virtual environment on its Python.
The interpreter that runs this script only bootstraps them, so the script uses no syntax newer than Python 3.10.
"""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

EXTRAS = ("imaging", "cluster", "lab", "dev")
TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
STAMP = VENV / "installed"
VENV_PYTHON = "Scripts/python.exe" if os.name == "nt" else "bin/python"
CONDA_PYTHON = VENV / "conda" / ("python.exe" if os.name == "nt" else "bin/python")


def main(extras: list[str]) -> None:
    if not set(extras) <= set(EXTRAS):
        sys.exit(f"Usage: python install.py [{'] ['.join(EXTRAS)}]")
    stamp = json.loads(STAMP.read_text() or "{}") if STAMP.is_file() else {}
    extras = sorted({*extras, *stamp.get("extras", [])})
    base = [str(VENV), hash_file("environment.yml")]  # an environment embeds its absolute path
    if stamp.get("base") != base or not (VENV / VENV_PYTHON).exists():
        reset_environment()
        stamp = {}
    if not stamp or ("imaging" in extras and "imaging" not in stamp["extras"]):
        install_conda_packages(include_ants="imaging" in extras)
        STAMP.write_text(json.dumps({"base": base, "extras": extras}))
    expected = {"base": base, "extras": extras, "pins": [hash_file("pyproject.toml"), hash_file("constraints.txt")]}
    if stamp != expected:
        install_cpu_torch()
        install_project([extra for extra in extras if extra != "imaging"])
        STAMP.write_text(json.dumps(expected))


def hash_file(name: str) -> str:
    return hashlib.sha256((ROOT / name).read_bytes()).hexdigest()


def reset_environment() -> None:
    is_environment = STAMP.is_file() or (VENV / "pyvenv.cfg").is_file()
    if VENV.is_symlink() or (any(VENV.glob("*")) and not is_environment):
        sys.exit(".venv is a symbolic link or not a virtual environment: move it away.")
    VENV.mkdir(exist_ok=True)
    STAMP.write_text("{}")  # never deleted, so that an interrupted reset resumes
    for path in set(VENV.iterdir()) - {STAMP}:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def run_pip(environment: Path, *arguments: str | Path, **options: bool) -> None:
    command = [environment / VENV_PYTHON, "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"]
    subprocess.run([*command, *arguments], cwd=ROOT, check=True, **options)


def install_conda_packages(include_ants: bool) -> None:
    print("Installing the conda-forge packages of environment.yml", flush=True)
    bootstrap = VENV / "bootstrap"
    subprocess.run([sys.executable, "-m", "venv", "--clear", bootstrap], check=True)
    run_pip(bootstrap, "--target", bootstrap / "packages", "py-rattler", "PyYAML")
    sys.path.insert(0, str(bootstrap / "packages"))
    import rattler
    import yaml

    dependencies = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    specs = [spec for spec in dependencies if isinstance(spec, str) and (include_ants or not spec.startswith("ants"))]
    records = asyncio.run(rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()))
    libraries = {record.name.normalized for record in records if "python" in " ".join(record.depends).split()}
    from_pip = libraries - {"gensim"}
    asyncio.run(rattler.install(records, VENV / "conda", ignored_packages=from_pip, show_progress=False))
    subprocess.run([CONDA_PYTHON, "-m", "venv", "--system-site-packages", VENV], check=True)


def install_cpu_torch() -> None:
    """Install PyTorch from TORCH_INDEX on Linux, where the default build adds several GB of CUDA."""
    index_url = os.environ.get("TORCH_INDEX", TORCH_INDEX).strip()
    if index_url and sys.platform == "linux":
        print("Installing PyTorch's CPU build", flush=True)
        try:
            run_pip(VENV, "--no-deps", "-i", index_url, "--retries=1", "--timeout=15", "torch", capture_output=True)
        except subprocess.CalledProcessError:
            print("TORCH_INDEX did not supply torch. Using pip's default index, whose build includes CUDA.", flush=True)


def install_project(extras: list[str]) -> None:
    print(f"Installing {', '.join(['cdonbd', *extras])}. The first time takes a few minutes.", flush=True)
    run_pip(VENV, "--editable", f".[{','.join(['reference', *extras])}]")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr, flush=True)
        os._exit(130)  # rattler's download threads would outlive a normal shutdown
    except Exception as error:  # rattler's exceptions share no base class
        sys.exit(f"The installation failed: {error}\nRun the same command to resume.")
