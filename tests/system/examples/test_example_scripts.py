"""Runs the README's example and the scripts in examples/, and checks their results.

The scripts that need more of Hugging Face's packages are tested in tests/system/libraries.
"""

import re
import runpy

import example_scripts
import helpers
import PIL.Image
import pytest
from safetensors.torch import load_file

import raytrainer as rt


def test_the_readme_example_runs_as_a_script(tmp_path):
    readme = (helpers.ROOT / "README.md").read_text()
    (code,) = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    with helpers.python(code, cwd=tmp_path) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "first: completed (epochs=5) after 80 steps" in output


@pytest.fixture
def example(pool, tmp_path, monkeypatch, capsys):
    return example_scripts.runner(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("name", "arguments", "min_accuracy"),
    [
        ("digits.py", [], 95),
        ("local_sgd.py", [], 93),
        ("unfreeze.py", [], 93),
        ("sweep.py", ["--samples", 2, "--workers", 1, "--epochs", 8], 70),
    ],
)
def test_the_digit_examples_learn(example, name, arguments, min_accuracy):
    assert example(name, *arguments)[1][0] >= min_accuracy


def test_the_corrupted_sample_is_found(pool, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(helpers.ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["", "--spoil", "77", "--storage-path", str(tmp_path / "runs")])
    runpy.run_path(str(helpers.ROOT / "examples/find_bad_sample.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("the worst sample, which is number 77\n")


def test_the_fashion_example_reports_the_saved_models_score(example, tmp_path):
    example_scripts.write_images(tmp_path)
    scope, (reported,) = example("fashion_mnist.py", "--data", tmp_path, "--name", "fashion")
    model, (images, labels) = scope["Net"](), scope["load"](tmp_path, "valid")[:]
    path = rt.open_run(tmp_path / "runs/fashion").checkpoint().path
    model.load_state_dict(load_file(f"{path}/model.safetensors"))
    assert reported == round(100 * (model(images).argmax(1) == labels).double().mean().item(), 2)


def test_the_gan_example_logs_its_samples(example, tmp_path):
    data = example_scripts.write_images(tmp_path)
    example("dcgan.py", "--data", data, "--name", "gan", "--samples-every", 3)
    grids = [PIL.Image.open(path).size for path in tmp_path.glob("runs/gan/media/*.png")]
    assert grids == [(238, 238)] * 2


def test_the_language_example_counts_tokens_alike_however_they_are_batched(example, tmp_path):
    example_scripts.write_language_model(tmp_path)
    common = ["finetune_lm.py", "--model", tmp_path, "--paragraphs", 90, "--lr", 0.02]
    before, after = example(*common, "--workers", 2, "--batch-size", 7, "--strategy", "fsdp")[1]
    assert after < before == example(*common, "--workers", 0, "--batch-size", 16)[1][0]
