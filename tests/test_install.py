"""install.py in a temporary project, with real venvs and pip, and a stub PyTorch wheel on a loopback index."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading
import tomllib
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest

ROOT = Path(__file__).parents[1]
CLOSED_PORT_URL = "http://127.0.0.1:9"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """The script, with the conda step and the project's installation recorded in `calls` and not run."""
    for name in ("install.py", "pyproject.toml", "constraints.txt", "environment.yml"):
        shutil.copy(ROOT / name, tmp_path)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": CLOSED_PORT_URL, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    for name, value in {**settings, "TORCH_INDEX": ""}.items():
        monkeypatch.setenv(name, value)
    spec = importlib.util.spec_from_file_location("install", tmp_path / "install.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)

    def create_venv(include_ants):
        """Create a virtual environment that links to the tests' own pip."""
        script.calls.append("conda with ANTs" if include_ants else "conda")
        venv.create(script.VENV, symlinks=True)
        (packages,) = script.VENV.glob("lib/*/site-packages")
        (packages / "pip").unlink(missing_ok=True)
        (packages / "pip").symlink_to(Path(importlib.util.find_spec("pip").origin).parent)

    script.calls = []
    script.install_conda_packages = create_venv
    script.install_project = script.calls.append
    return script


@pytest.fixture
def torch_index(tmp_path):
    pinned = (ROOT / "constraints.txt").read_text().split("\ntorch==")[1].split()[0]
    (tmp_path / "index/torch").mkdir(parents=True)
    for version in (f"{pinned}+cpu", "99.0+cpu"):
        with zipfile.ZipFile(tmp_path / f"index/torch/torch-{version}-py3-none-any.whl", "w") as wheel:
            directory = f"torch-{version}.dist-info"
            wheel.writestr("torch.py", f"print({version!r})")
            metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nRequires-Dist: sympy"
            wheel.writestr(f"{directory}/METADATA", metadata)
            wheel.writestr(f"{directory}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
            wheel.writestr(f"{directory}/RECORD", "")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", f"{pinned}+cpu"
        server.shutdown()


def test_python_version_and_extras_agree_between_files(install):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    version = (ROOT / ".python-version").read_text().strip()
    assert project["requires-python"] == f">={version}"
    assert f"- python={version} " in (ROOT / "environment.yml").read_text()
    assert set(project["optional-dependencies"]) ^ set(install.EXTRAS) == {"reference", "imaging"}


def test_environment_of_release_0_3_is_replaced(install):
    venv.create(install.VENV, symlinks=True)
    install.STAMP.write_text(json.dumps({"folder": str(install.VENV), "pins": [], "extras": ["imaging", "lab"]}))
    (install.VENV / "lib/python3.11").mkdir()
    install.main([])
    assert not (install.VENV / "lib/python3.11").exists()
    assert install.calls == ["conda with ANTs", ["lab"]]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("step", ["install_conda_packages", "install_project"])
def test_installation_resumes_without_repeating_finished_steps(install, monkeypatch, step, error):
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(install, step, Mock(side_effect=error))
        install.main(["imaging", "lab"])
    install.main(["imaging", "lab"])
    install.main(["imaging", "lab"])
    assert install.calls == ["conda with ANTs", ["lab"]]


def test_directory_without_a_venv_is_not_cleared(install):
    install.VENV.mkdir()
    (install.VENV / "notes.txt").touch()
    with pytest.raises(SystemExit, match="move it away"):
        install.main([])
    assert (install.VENV / "notes.txt").exists()


def test_only_new_extras_or_pins_trigger_an_installation(install):
    for extras in ([], [], ["lab"], ["imaging"], ["lab"], []):
        install.main(extras)
    (install.ROOT / "constraints.txt").write_text("numpy==2")
    install.main([])
    assert install.calls == ["conda", [], ["lab"], "conda with ANTs", ["lab"], ["lab"]]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the default build has no CUDA")
@pytest.mark.parametrize("index", ["loopback", CLOSED_PORT_URL, ""])
def test_torch_comes_from_its_index_or_is_left_to_the_default_one(install, torch_index, index, monkeypatch, capsys):
    address, version = torch_index
    monkeypatch.setenv("TORCH_INDEX", address if index == "loopback" else index)
    install.main([])
    process = subprocess.run([install.VENV / install.VENV_PYTHON, "-c", "import torch"], capture_output=True, text=True)
    assert process.stdout.strip() == (version if index == "loopback" else "")
    assert ("did not supply torch" in capsys.readouterr().out) == (index == CLOSED_PORT_URL)
    assert install.calls == ["conda", []]
