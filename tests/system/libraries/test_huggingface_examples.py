"""Runs the examples that need Hugging Face's packages, and checks that they learn."""

import math

import example_scripts
import pytest


@pytest.fixture
def example(pool, tmp_path, monkeypatch, capsys):
    return example_scripts.runner(tmp_path, monkeypatch, capsys)


def test_contrastive_example_learns(example, tmp_path):
    model = example_scripts.write_language_model(tmp_path / "model", init_std=0.5)
    arguments = ["--model", model, "--paragraphs", 200, "--batch-size", 64, "--lr", 0.02]
    before, after = example("contrastive.py", *arguments)[1]
    assert after < before


def test_distillation_example_brings_the_student_closer_to_the_teacher(example, tmp_path):
    student = example_scripts.write_language_model(tmp_path / "student")
    teacher = example_scripts.write_language_model(tmp_path / "teacher", init_std=0.5)
    arguments = ["--student", student, "--teacher", teacher, "--paragraphs", 90, "--lr", 0.05]
    before, after = example("distil_lora.py", *arguments)[1]
    assert after < before


def test_pretraining_example_learns_prose_and_code(example):
    prose, code = example("pretrain.py", "--max_steps", 20, "--width", 32)[1]
    assert max(prose, code) < math.log(256) - 0.5
    assert prose != code
