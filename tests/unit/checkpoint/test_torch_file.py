"""Reads files of `torch.save` that hold objects, without running their pickled code."""

import argparse
import enum
import functools
import os
import pathlib
import zipfile
from collections import defaultdict, deque

import helpers
import numpy as np
import pytest
import torch
from torch import nn

import raytrainer as rt
from raytrainer.serialization.torch_file import Unbuilt, load_torch_file
from raytrainer.storage.files import Files


class Calls:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Settings(dict):
    pass


class Names(list):
    pass


class Colour(enum.Enum):
    RED = 1


class Slotted:
    __slots__ = ("size",)

    def __init__(self):
        self.size = 3

    @classmethod
    def make(cls):
        return cls()


def save(tmp_path, **entries):
    """Save a linear model as a `.ckpt` file with further entries. Return the model and the path."""
    torch.save(
        {"state_dict": (model := helpers.linear()).state_dict(), **entries},
        path := tmp_path / "x.ckpt",
    )
    return model, path


def test_weights_load_beside_any_objects(tmp_path):
    loop = Settings(a=1)
    loop["self"], loop.note = loop, "text"
    objects = [
        *(loop, Names([1, 2]), Colour.RED, Slotted(), Calls(Slotted.make), Slotted, range(3)),
        *(nn.CrossEntropyLoss(torch.ones(3)), functools.partial(torch.optim.SGD, lr=1), {Colour}),
        *(pathlib.Path("a"), np.array(["a", None]), np.random.default_rng(0), torch.relu),
    ]
    model, path = save(tmp_path, hyper_parameters=objects, callbacks={Slotted: {}})
    helpers.assert_same_bits(rt.load_weights(helpers.linear(), path), model)
    assert "pathlib" in str(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def test_plain_data_is_rebuilt(tmp_path):
    data = {
        "number": np.float32(0.1),
        "queue": deque([np.int64(1)], 4),
        "counts": defaultdict(int, a=2),
        "empty": (defaultdict(list), b"", frozenset({1})),
        "arguments": argparse.Namespace(lr=np.float64(0.5)),
    }
    array = np.arange(6, dtype=">i2").reshape(2, 3).T
    torch.save([data, array, Settings(a=1)], tmp_path / "x.pt")
    loaded, loaded_array, settings = load_torch_file(Files.at(tmp_path / "x.pt"))
    assert repr(loaded) == repr(data)
    assert (loaded_array.tolist(), dict(settings)) == (array.tolist(), {"a": 1})


def test_pickled_code_does_not_run(tmp_path):
    marker = tmp_path / "ran"
    calls = [Calls(open, str(marker), "w"), Calls(pathlib.Path.touch, marker)]
    calls.append(Calls(exec, f"open({str(marker)!r}, 'w').close()"))
    model, path = save(tmp_path, hyper_parameters=calls)
    helpers.assert_same_bits(rt.load_weights(helpers.linear(), path), model)
    assert all(isinstance(c, Unbuilt) for c in load_torch_file(Files.at(path))["hyper_parameters"])
    assert not marker.exists()
    torch.load(path, weights_only=False)["hyper_parameters"][0].close()
    assert marker.exists()


def test_module_that_torch_blocks_is_named(tmp_path):
    _, path = save(tmp_path, hyper_parameters=Calls(os.mkdir, str(tmp_path / "ran")))
    with pytest.raises(rt.CheckpointError, match=r"without running pickled code.*mkdir") as caught:
        rt.load_weights(helpers.linear(), path)
    assert "weights_only" not in str(caught.value)
    assert not (tmp_path / "ran").exists()


def flip_a_weight(path):
    data = path.read_bytes()
    weight = torch.load(path)["state_dict"]["weight"].numpy().tobytes()
    path.write_bytes(data.replace(weight, weight[::-1]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "truncated or damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated or damaged"),
        (lambda path: path.write_text("model_checkpoint_path"), "torch.save has not written it"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "torch.save has not written it"),
        (flip_a_weight, "Bad CRC"),
        (lambda path: torch.save(helpers.linear().state_dict(), path), 'no "state_dict"'),
        (lambda path: torch.save(helpers.linear(), path), "not a Lightning checkpoint"),
        (lambda path: torch.save({"state_dict": {"weight": Slotted()}}, path), "pickled .*Slotted"),
        (lambda path: torch.save({"state_dict": {"weight": 1}}, path), "weight is no tensor"),
    ],
)
def test_bad_file_is_named(tmp_path, spoil, message):
    spoil(path := save(tmp_path)[1])
    with pytest.raises(rt.CheckpointError, match=f"x.ckpt .*{message}"):
        rt.load_weights(helpers.linear(), path)
