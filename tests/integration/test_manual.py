"""The manual's snippets and the examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import example_scripts
import PIL.Image
import pytest
from safetensors.torch import load_file

import raytrainer as rt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("manual")


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_snippets_run_after_the_readmes(page, pool, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    scope = {"__name__": "__main__"}
    for code in dict.fromkeys([*snippets(ROOT / "README.md"), *snippets(page)]):
        exec(compile(code, page.name, "exec"), scope)
    assert "first: completed (epochs=5) after 80 steps" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        titles = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE)
        assert anchor in ["", *(title.lower().replace(" ", "-") for title in titles)]


def test_the_reference_has_every_name_and_setting():
    text = (ROOT / "docs/api.md").read_text()
    fields = [*rt.Learner.__dataclass_fields__, *rt.Trainer.__dataclass_fields__]
    names = [name for name in [*rt.__all__, *fields] if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`[^`]*\b{name}\b", text)] == []


@pytest.fixture
def example(pool, folder, monkeypatch, capsys):
    return example_scripts.runner(folder, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("name", "arguments", "least"),
    [
        ("digits.py", [], 95),
        ("local_sgd.py", [], 93),
        ("unfreeze.py", [], 93),
        pytest.param(
            "sweep.py", ["--samples", 2, "--workers", 1, "--epochs", 8], 70, marks=pytest.mark.slow
        ),
    ],
)
def test_the_digit_examples_learn(example, name, arguments, least):
    assert example(name, *arguments)[1][0] >= least


def test_the_spoilt_sample_is_found(pool, folder, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["", "--spoil", "77", "--storage-path", str(folder / "runs")])
    runpy.run_path(str(ROOT / "examples/find_bad_sample.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("the worst sample, which is number 77\n")


def test_the_fashion_example_reports_the_saved_models_score(example, folder, tmp_path):
    example_scripts.write_images(tmp_path)
    scope, (reported,) = example("fashion_mnist.py", "--data", tmp_path, "--name", "fashion")
    model, (images, labels) = scope["Net"](), scope["load"](tmp_path, "valid")[:]
    path = rt.open_run(folder / "runs/fashion").checkpoint().path
    model.load_state_dict(load_file(f"{path}/model.safetensors"))
    assert reported == round(100 * (model(images).argmax(1) == labels).double().mean().item(), 2)


def test_the_gan_example_logs_its_samples(example, folder, tmp_path):
    data = example_scripts.write_images(tmp_path)
    example("dcgan.py", "--data", data, "--name", "gan", "--samples-every", 3)
    grids = [PIL.Image.open(path).size for path in folder.glob("runs/gan/media/*.png")]
    assert grids == [(238, 238)] * 2


def test_the_language_example_counts_tokens_alike_however_they_are_batched(example, tmp_path):
    example_scripts.write_language_model(tmp_path)
    common = ["finetune_lm.py", "--model", tmp_path, "--paragraphs", 90, "--lr", 0.02]
    before, after = example(*common, "--workers", 2, "--batch-size", 7, "--strategy", "fsdp")[1]
    assert after < before == example(*common, "--workers", 0, "--batch-size", 16)[1][0]
