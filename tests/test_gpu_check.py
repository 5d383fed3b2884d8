"""`make gpu-check` must start on a machine that has only the usual scientific packages."""

import subprocess
import sys

import pytest

from benchmarks import gpu
from tests.project import ROOT

ABSENT = "botocore datasets librosa nltk obstore pycocotools python_speech_features ray torchdata"


@pytest.mark.slow
def test_the_cuda_tests_are_collected_without_rare_packages():
    hide = f"import sys, pytest; sys.modules.update(dict.fromkeys({ABSENT.split()}))"
    command = [sys.executable, "-c", f"{hide}; sys.exit(pytest.main())", "--collect-only", "-q"]
    done = subprocess.run([*command, *gpu.cuda_tests()], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
