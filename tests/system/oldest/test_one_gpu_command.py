"""Rehearses `python tests/one_gpu` on a simulated GPU, and tests how it reports failures."""

import os
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import helpers
import psutil
import pytest
from cases import versions
from packaging.requirements import Requirement

COMMAND = helpers.ROOT / "tests/one_gpu"
SIMULATOR = [helpers.ROOT / "tests/fakecuda/run", "1"]
NEEDED = ["cloudpickle", "numpy", "psutil", "pyarrow", "pytest", "pyyaml", "rich", "torch"]


def with_dependencies(names):
    """Return the installed distributions of these names, and of all that they require."""
    pending, found = list(map(Requirement, names)), {}
    while pending:
        wanted = pending.pop()
        for extra in {"", *wanted.extras}:
            if (wanted.name, extra) not in found:
                found[wanted.name, extra] = installed = versions.installed(wanted.name)
                required = map(Requirement, installed.requires or [])
                pending += [
                    r for r in required if not r.marker or r.marker.evaluate({"extra": extra})
                ]
    return found.values()


def python_with_only(names, folder):
    """Build a virtual environment of links to these packages, and return its Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for installed in with_dependencies(names):
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / name).is_symlink():
                (packages / name).symlink_to(installed.locate_file(name))
    return folder / "bin/python"


def run(*command, cwd):
    """Run the command without the tests' import path. Return its exit code and its report."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    code = subprocess.run([*command, "--report=report.md"], cwd=cwd, env=variables).returncode
    report = (cwd / "report.md").read_text()
    print(report)
    return code, report


@pytest.mark.timeout(1300)
def test_rehearsal_passes_without_ray_mlflow_plotext_or_an_installed_raytrainer(tmp_path):
    python = python_with_only([*NEEDED, "lightning"], tmp_path / "environment")
    assert subprocess.run([python, "-I", "-c", "import raytrainer"]).returncode == 1
    code, report = run(*SIMULATOR, python, COMMAND, "--seconds=1250", cwd=tmp_path)
    assert (code, "All 8 parts passed." in report) == (0, True)
    assert "| torch | 2.11.0" in report
    assert "| GPU | simulated" in report
    for name in ("ray", "mlflow", "plotext"):
        assert f"| {name} | not installed |" in report
    for contender in ("by-hand", "raytrainer", "lightning"):
        assert f"| gpt2 | {contender} |" in report
    assert report.count("real NCCL has connected no ranks") == 4
    assert "| test_torch_model_with_a_plan_matches_a_plain_loop[fsdp] | passed |" in report
    assert "needs transformers" in report


@pytest.mark.timeout(600)
def test_no_model_parallel_test_is_skipped_with_transformers(tmp_path):
    options = ["--only=model-parallel", "--seconds=550"]
    code, report = run(*SIMULATOR, sys.executable, COMMAND, *options, cwd=tmp_path)
    assert (code, "skipped" in report) == (0, False)


def test_report_says_that_lightning_is_absent(tmp_path):
    python = python_with_only(NEEDED, tmp_path / "environment")
    code, report = run(*SIMULATOR, python, COMMAND, "--only=benchmark", cwd=tmp_path)
    assert (code, "Lightning is not installed" in report) == (0, True)
    assert "| gpt2 | raytrainer |" in report


def test_missed_target_fails_the_benchmark():
    script = [helpers.ROOT / "benchmarks/gpu.py", "--device=cpu", "--tiny", "--repeats=1"]
    options = ["--target=1e-9", "--only", "small", "by-hand", "raytrainer"]
    done = subprocess.run([sys.executable, *script, *options], capture_output=True, text=True)
    assert (done.returncode, "The target is missed on small" in done.stderr) == (1, True)


def test_without_a_gpu_nothing_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, report = run(sys.executable, COMMAND, cwd=tmp_path)
    assert (code, "torch finds no GPU" in report, "| passed" in report) == (1, True, False)


def run_with_parts(folder, seconds, **files):
    """Run the command with one part for each file of tests that is given, in place of its own."""
    for name, text in files.items():
        imports = "import os, signal, subprocess, sys, threading\n"
        (folder / f"test_{name}.py").write_text(imports + textwrap.dedent(text))
    script = f"""
        import runpy, sys
        sys.path.insert(0, {str(COMMAND)!r})
        import parts
        parts.PARTS = [parts.Tests(name, 1, f"{folder}/test_{{name}}.py") for name in {[*files]}]
        runpy.run_path(sys.path[0], run_name="__main__")
    """
    return run(sys.executable, "-c", textwrap.dedent(script), f"--seconds={seconds}", cwd=folder)


def test_failure_crash_and_hang_cost_no_other_test(tmp_path):
    faulty = f"""
        def test_fails():
            assert 1 + 1 == 3
        def test_crashes():
            os.kill(os.getpid(), signal.SIGSEGV)
        def test_hangs():
            child = subprocess.Popen(["tail", "-f", os.devnull], start_new_session=True)
            open("{tmp_path}/pid", "w").write(str(child.pid))
            threading.Event().wait()
        def test_follows():
            pass
    """
    logs_as_nccl = """
        def test_connects(record_property):
            record_property("transport", "NCCL")
            with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
                log.write("NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0")
    """
    code, report = run_with_parts(
        tmp_path, 120, faulty=faulty, broken="import absent", last=logs_as_nccl
    )
    assert (code, "Not passed: faulty (failed), broken (failed)." in report) == (1, True)
    for name in ("fails", "crashes", "hangs"):
        assert f"| test_{name} | failed |" in report
    assert "| test_follows | passed |" in report
    for text in ("assert (1 + 1) == 3", "status -11", "time limit", "in test_hangs", "'absent'"):
        assert text in report
    assert "NCCL's own log: NET/Socket." in report
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_report_is_written_when_the_command_is_terminated(tmp_path):
    terminates = """
        def test_passes():
            pass
        def test_terminates():
            os.kill(os.getppid(), signal.SIGTERM)
            threading.Event().wait()
    """
    code, report = run_with_parts(tmp_path, 200, first=terminates, second="")
    assert (code, "Not passed: first (failed), second (not run)." in report) == (1, True)
    assert "| test_passes | passed |" in report
