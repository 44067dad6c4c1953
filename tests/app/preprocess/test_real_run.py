import json
import subprocess
import sys
from pathlib import Path


def test_real_run_meets_quality_and_memory_thresholds(samples):
    script = Path(__file__).parents[3] / "benchmarks" / "preprocess.py"
    metrics = json.loads(subprocess.check_output([sys.executable, script, samples / "raw_run"]))
    assert metrics["dice"] >= 0.88
    assert metrics["homologue_r"] >= 0.7
    assert all(region.startswith(("Occipital", "Fusiform")) for region in list(metrics["task_peaks"])[:3])
    assert metrics["pairs_with_marker_on_left"] == 45
    assert metrics["peak_gb"] < 2
