"""make train, make gpu-check and the tests, on machines that are unlike the one that develops them."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.editing import clone
from tests.helpers import ROOT, python

# `python -m venv` as on Colab, which has no ensurepip; and as on a machine with no network, where pip then fails
VENVS = {
    "cannot be made": "{python} -m venv --without-pip .venv; exit 1",
    "cannot be filled": "{python} -m venv --without-pip .venv; ln -sf /bin/false .venv/bin/pip; exit 0",
}


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("venv", [pytest.param("cannot be filled", marks=pytest.mark.slow), "cannot be made"])
def test_make_uses_the_installed_torch_where_a_venv_fails(venv, tokens, tmp_path):
    folder, wrapper = clone(tmp_path / "clone"), tmp_path / "python3"
    script = f'#!/bin/sh\nif [ "$2" = venv ]; then {VENVS[venv]}; fi\nexec {{python}} "$@"\n'
    wrapper.write_text(script.format(python=sys.executable))
    wrapper.chmod(0o755)

    def make(target, arguments):
        command, env = ["make", target, f"PYTHON={wrapper}", f"ARGS={arguments}"], os.environ | {"MAKEFLAGS": ""}
        done = subprocess.run(command, cwd=folder, env=env | {"PET_STANDALONE": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    output = make("train", f"{tokens} --num_iterations 2")
    assert "step 2/2" in output and "warning: .venv could not be set up" in output
    assert (folder / ".venv/bin/python").exists() and "--toy" in make("gpu-check", "--help")


@pytest.mark.parametrize("selection, visible", [("-m 'not slow'", ""), ("-m gpu", "0")])
def test_only_the_gpu_tests_see_a_machines_gpu(selection, visible, tmp_path):
    """So a test that names no device gets the CPU, and so do the commands that it starts."""
    (tmp_path / "conftest.py").write_text("from tests.conftest import pytest_configure")
    check = f"assert os.environ['CUDA_VISIBLE_DEVICES'] == {visible!r}"
    (tmp_path / "test_it.py").write_text(f"import os, pytest\n@pytest.mark.gpu\ndef test(): {check}")
    assert "1 passed" in python(f"-m pytest -q {selection}", tmp_path, CUDA_VISIBLE_DEVICES="0", PYTHONPATH=str(ROOT))
