"""Runs the examples as scripts, on small stand-ins for what they would download."""

import gzip
import re
import runpy
import sys

import helpers
import torch

import raytrainer as rt


def runner(folder, monkeypatch, capsys):
    """Return a function that runs an example, after `check` has passed on what it trains.

    That function returns the script's globals, and the decimal numbers in its last printed line.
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
    monkeypatch.syspath_prepend(helpers.ROOT / "examples")
    monkeypatch.chdir(folder)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        scope = runpy.run_path(str(helpers.ROOT / "examples" / name), run_name="__main__")
        last = capsys.readouterr().out.splitlines()[-1]
        return scope, [float(number) for number in re.findall(r"\d+\.\d+", last)]

    return run


def write_images(folder):
    """Write 300 random images for each split, in Fashion-MNIST's file format."""
    generator = torch.Generator().manual_seed(0)
    for prefix in ("train", "t10k"):
        for name, header, size, top in (("images-idx3", 16, 784, 256), ("labels-idx1", 8, 1, 10)):
            body = torch.randint(top, (300 * size,), generator=generator).tolist()
            data = gzip.compress(bytes(header) + bytes(body))
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(data)
    return folder


def write_language_model(folder, init_std=0.02):
    """Save a five-word GPT-2 and its tokenizer. `init_std` scales the initial weights."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "a": 2, "of": 3, "is": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", eos_token="?").save_pretrained(
        folder
    )
    sizes = {"vocab_size": 5, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": init_std}
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder
