"""Runs the long-context example on Ray workers, with a small Llama that reads bytes."""

import runpy

import example_scripts
import helpers
import torch
import transformers as hf


def write_llama(folder):
    """Save a Llama of random weights with grouped queries, and a tokenizer of bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    saved = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    saved.save_pretrained(folder)
    sizes = {"vocab_size": len(symbols), "hidden_size": 32, "intermediate_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(**sizes, **heads, num_hidden_layers=2)
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def test_example_learns_the_same_on_context_and_tensor_peers(pool, tmp_path, monkeypatch, capsys):
    example = example_scripts.runner(tmp_path, monkeypatch, capsys)
    arguments = ["--model", write_llama(tmp_path / "model"), "--length", 1024, "--rows", 12]
    arguments += ["--lr", 0.01]
    before, after = example("long_context.py", *arguments)[1]
    assert after < before - 1
    arguments += ["--context_parallel", 1, "--tensor_parallel", 2]
    assert abs(example("long_context.py", *arguments)[1][1] - after) < 0.01


def test_positions_start_again_at_each_document_and_row(monkeypatch):
    monkeypatch.syspath_prepend(helpers.ROOT / "examples")
    pack = runpy.run_path(str(helpers.ROOT / "examples/long_context.py"))["pack"]
    rows = pack([[1, 2], [3, 4, 5, 6], [7, 8, 9]], 4)
    assert [row["position_ids"].tolist() for row in rows] == [[0, 1, 0, 1]] * 2
    assert [row["labels"].tolist() for row in rows] == [[-100, 2, -100, 4], [-100, 6, -100, 8]]
