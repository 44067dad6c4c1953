"""Wall time and peak memory of the commands, beside an earlier revision on the same machine.

python benchmarks/commands.py ABIDE_DIRECTORY [NAME...] [--against REVISION] [--repeats N]

A name is one of those in `main`, or SUBJECTSxREGIONS for `analyze` on a simulated cohort. Each measurement is a new
process with an empty cache and compiled kernels, and the best of the repeats counts. Memory is the sum over the process
and its children. The earlier revision runs on this environment's packages.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

ROOT = Path(__file__).absolute().parents[1]
CDONBD = [sys.executable, "-c", "import sys; from cdonbd_lib.cli import main; sys.exit(main())"]
PIPELINE = """
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from cdonbd_lib import Edges, evaluate, load_cohort
evaluate(load_cohort("cobre"), [("mine", make_pipeline(Edges(), LogisticRegression()))]).table
"""
TESTS = """
import os, pytest
os.chdir(os.environ["PYTHONPATH"])
status = pytest.main("-q -n 2 --dist loadfile --no-loadscope-reorder".split())
assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)  # an earlier revision's may fail on newer libraries
"""


def write_simulated_cohort(directory, n_subjects, n_regions):
    """Write and return the arguments of `analyze` for a cohort with a weak effect and one covariate."""
    directory = directory / f"{n_subjects}x{n_regions}"
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    loadings = rng.normal(0, 0.5, (8, n_regions))
    for number in range(n_subjects):
        subject_loadings = loadings + rng.normal(0, 0.15, loadings.shape)
        subject_loadings[0, :4] += 0.1 * (number % 2)
        series = rng.normal(size=(200, 8)) @ subject_loadings + rng.normal(size=(200, n_regions))
        np.save(directory / f"{number}.npy", series.astype(np.float32))
    table = pd.DataFrame({"participant_id": range(n_subjects), "group": np.resize(["HC", "SZ"], n_subjects)})
    table = table.assign(age=rng.integers(20, 60, n_subjects), file=[f"{number}.npy" for number in range(n_subjects)])
    table.to_csv(directory / "table.csv", index=False)
    return [directory / "table.csv"]


def write_abide_table(source, directory, sites=""):
    """Write and return the arguments for the ABIDE sites that match the regular expression `sites`."""
    table = pd.read_csv(source / "phenotypes.csv")
    with tempfile.NamedTemporaryFile(suffix=".csv", dir=directory, delete=False) as file:
        table[table["SITE_ID"].str.match(sites)].to_csv(file, index=False)
    return [file.name, "--files", source / "series/*{id}_rois_aal.npy", "--positive", "1", "--exclude-bad"]


def measure(command, source_directory, directory):
    """Return the wall time of `command` in seconds, and its peak memory in gigabytes."""
    with tempfile.TemporaryDirectory(dir=directory) as data, tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"CDONBD_DATA": data, "PYTHONPATH": str(source_directory), "TQDM_DISABLE": "1"}
        start_time = time.perf_counter()
        peak = 0
        process = psutil.Popen(command, cwd=directory, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(True)]))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        assert process.returncode == 0, log.read()
    return seconds, peak / 1e9


def main(source, names, against, repeats, temporary_directory):
    source_directories = {
        temporary_directory / "now": ROOT,
        temporary_directory / "before": temporary_directory / against,
    }
    for directory in (*source_directories, temporary_directory / against):
        directory.mkdir()
    archive = subprocess.check_output(["git", "archive", against], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=temporary_directory / against, check=True)
    for directory, source_directory in source_directories.items():  # this also compiles the kernels
        measure(
            [*CDONBD, "analyze", *write_abide_table(source, temporary_directory, "UM"), "--quick", "--out", "um"],
            source_directory,
            directory,
        )
        measure(
            [*CDONBD, "analyze", "cobre", "--quick", "--set", "activation=tanh", "--out", "out"],
            source_directory,
            directory,
        )

    others = [*write_abide_table(source, temporary_directory, "(?!UM)"), "--out", "validation"]
    commands = {
        "cobre": [*CDONBD, "analyze", "cobre", "--out", "out"],
        "abide": [*CDONBD, "analyze", *write_abide_table(source, temporary_directory), "--out", "out"],
        "validate": [*CDONBD, "validate", "um/models/1_vs_2_cdonbd.npz", *others],
        "validate-spectral": [*CDONBD, "validate", "um/models/1_vs_2.npz", *others],
        "pipeline": [sys.executable, "-c", PIPELINE],
        "quick": [*CDONBD, "reproduce", "--quick", "--out", "report"],
        "report": [*CDONBD, "reproduce", "--out", "report"],
        "tests": [sys.executable, "-c", TESTS],
    }
    print(f"{'':18}{'now':>20}{against:>20}   times as fast")
    for name in names or ["20x90", "100x300", *commands, "5000x90"]:
        if name not in commands:
            commands[name] = [
                *CDONBD,
                "analyze",
                *write_simulated_cohort(temporary_directory, *map(int, name.split("x"))),
                "--out",
                "out",
            ]
        runs = [
            [
                measure(commands[name], source_directory, directory)
                for directory, source_directory in source_directories.items()
            ]
            for _ in range(repeats)
        ]
        now, before = np.min(runs, axis=0)
        cells = "".join(f"{seconds:10.1f} s{memory:5.1f} GB" for seconds, memory in (now, before))
        print(f"{name:18}{cells}{before[0] / now[0]:16.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("source", type=lambda text: Path(text).absolute())
    parser.add_argument("names", nargs="*")
    parser.add_argument("--against", default="15361ea")
    parser.add_argument("--repeats", type=int, default=1)
    with tempfile.TemporaryDirectory() as temporary:
        main(**vars(parser.parse_args()), temporary_directory=Path(temporary))
