"""Tests the wheel that the project builds."""

import shutil
import subprocess
import sys
import zipfile

from helpers import ROOT


def test_wheel_holds_the_whole_package(tmp_path):
    shutil.copytree(ROOT / "raytrainer", tmp_path / "raytrainer")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    packed = zipfile.ZipFile(*tmp_path.glob("dist/*.whl")).namelist()
    sources = [str(path.relative_to(ROOT)) for path in ROOT.glob("raytrainer/**/*.py")]
    assert {*sources, "raytrainer/py.typed"} <= set(packed)
