"""Send SIGINT or SIGTERM at random moments of `cdonbd analyze`, and check the output directory after each.

python benchmarks/interrupts.py [SIGNAL_COUNT]

Every run must end, and leave either the earlier output byte for byte or a complete new one.
"""

import json
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from commands import CDONBD, write_simulated_cohort

from cdonbd_lib._utils.storage import hash_file


def hash_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != ".cdonbd-lock")
    return {path.relative_to(directory).as_posix(): hash_file(path, "sha256") for path in files}


def classify_output(directory, earlier_digests):
    digests = hash_files(directory)
    if digests == earlier_digests:
        return "earlier output unchanged"
    del digests[".cdonbd-files.json"]
    is_complete = digests == json.loads((directory / ".cdonbd-files.json").read_bytes())
    return "new output complete" if is_complete else "PARTIAL OUTPUT"


def main(signal_count):
    rng = np.random.default_rng(0)
    outcomes = Counter()
    latencies = []
    with TemporaryDirectory() as directory:
        output_directory = Path(directory, "results")
        command = [
            *CDONBD,
            "analyze",
            *write_simulated_cohort(Path(directory), 24, 30),
            "--quick",
            "--out",
            output_directory,
        ]
        for _ in range(2):  # the first run compiles the kernels
            start_time = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            duration = time.perf_counter() - start_time
        while outcomes.total() < signal_count:
            earlier_digests = hash_files(output_directory)
            seed = ["--seed", str(rng.integers(10**6))]
            with subprocess.Popen([*command, *seed], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                time.sleep(rng.uniform(0, duration))
                if process.poll() is not None:
                    continue
                process.send_signal(rng.choice([signal.SIGINT, signal.SIGTERM]))
                start_time = time.perf_counter()
                process.wait(60)
                latencies.append(time.perf_counter() - start_time)
            outcomes[f"status {process.returncode}, {classify_output(output_directory, earlier_digests)}"] += 1
    print(dict(outcomes), f"longest time to exit: {max(latencies):.1f} s")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on an ignored SIGINT
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
