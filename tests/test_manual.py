"""The manual's snippets and the examples run, and its links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import raytrainer as rt

ROOT = Path(__file__).parents[1]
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
    """Runs an example as a script. Returns its globals, and the numbers in its last line.

    What it trains must pass `check` first.
    """
    fit, sweep = rt.Trainer.fit, rt.Trainer.sweep

    def checked_fit(trainer, *arguments):
        assert trainer.check(*arguments).findings == []
        return fit(trainer, *arguments)

    def checked_sweep(trainer, build, space, **options):
        config = {name: values.sample() for name, values in space.items()}
        assert trainer.check(*build(config)).findings == []
        return sweep(trainer, build, space, **options)

    monkeypatch.setattr(rt.Trainer, "fit", checked_fit)
    monkeypatch.setattr(rt.Trainer, "sweep", checked_sweep)

    def run(name, *arguments):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        scope = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        last = capsys.readouterr().out.splitlines()[-1]
        return scope, [float(number) for number in re.findall(r"\d+\.\d+", last)]

    return run


@pytest.mark.parametrize(
    ("name", "arguments", "least"),
    [
        ("digits.py", [], 95),
        ("local_sgd.py", [], 93),
        ("unfreeze.py", [], 93),
        ("sweep.py", ["--samples", 2, "--workers", 1, "--epochs", 8], 70),
    ],
)
def test_the_digit_examples_learn(example, name, arguments, least):
    assert example(name, *arguments)[1][0] >= least


def test_the_fashion_example_reports_the_saved_models_score(example, folder, tmp_path):
    import gzip

    generator = torch.Generator().manual_seed(0)
    for prefix in ("train", "t10k"):
        for name, header, size, top in (("images-idx3", 16, 784, 256), ("labels-idx1", 8, 1, 10)):
            body = torch.randint(top, (300 * size,), generator=generator).tolist()
            data = gzip.compress(bytes(header) + bytes(body))
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(data)
    scope, (reported,) = example("fashion_mnist.py", "--data", tmp_path, "--name", "fashion")
    model, (images, labels) = scope["Net"](), scope["load"](tmp_path, "valid")[:]
    path = rt.open_run(folder / "runs/fashion").checkpoint().path
    model.load_state_dict(load_file(f"{path}/model.safetensors"))
    assert reported == round(100 * (model(images).argmax(1) == labels).double().mean().item(), 2)


def test_the_language_example_counts_tokens_alike_however_they_are_batched(example, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "a": 2, "of": 3, "is": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"vocab_size": 5, "n_embd": 8, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(tmp_path)
    common = ["finetune_lm.py", "--model", tmp_path, "--paragraphs", 90, "--lr", 0.02]
    before, after = example(*common, "--workers", 2, "--batch-size", 7, "--strategy", "fsdp")[1]
    assert after < before == example(*common, "--workers", 0, "--batch-size", 16)[1][0]
