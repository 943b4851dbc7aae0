"""The examples that need Hugging Face's packages."""

import math

import example_scripts
import pytest


@pytest.fixture
def example(pool, tmp_path, monkeypatch, capsys):
    return example_scripts.runner(tmp_path, monkeypatch, capsys)


def test_the_contrastive_example_learns(example, tmp_path):
    model = example_scripts.write_language_model(tmp_path / "model", spread=0.5)
    arguments = ["--model", model, "--paragraphs", 200, "--batch-size", 64, "--lr", 0.02]
    before, after = example("contrastive.py", *arguments)[1]
    assert after < before


def test_the_student_nears_its_teacher(example, tmp_path):
    student = example_scripts.write_language_model(tmp_path / "student")
    teacher = example_scripts.write_language_model(tmp_path / "teacher", spread=0.5)
    arguments = ["--student", student, "--teacher", teacher, "--paragraphs", 90, "--lr", 0.05]
    before, after = example("distil_lora.py", *arguments)[1]
    assert after < before


def test_pretraining_learns_both_kinds_of_text(example):
    prose, code = example("pretrain.py", "--steps", 20, "--width", 32)[1]
    assert max(prose, code) < math.log(256) - 0.5
    assert prose != code
