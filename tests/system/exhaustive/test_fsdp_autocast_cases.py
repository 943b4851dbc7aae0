"""All-gathering in half precision changes no bit of compiled blocks or of transformers' models."""

import autocast_models
import helpers
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import raytrainer as rt


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


@pytest.mark.parametrize(
    ("blocks", "fullgraph"),
    [
        ([autocast_models.Linear, autocast_models.Transposed, autocast_models.Lookup], False),
        ([autocast_models.Lookup], True),
    ],
)
def test_compiled_blocks_have_the_bits_that_ddp_gives(trainer, blocks, fullgraph):
    def fit(strategy, **options):
        learner = helpers.learner(
            model=lambda: autocast_models.network(blocks, 4, 2),
            optimizer=sgd,
            precision="bf16",
            **options,
        )
        return trainer(workers=2, strategy=strategy).fit(learner, helpers.loader(32)).model

    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": fullgraph}
    helpers.assert_same_bits(fit(rt.FSDP((autocast_models.Linear,)), compile=options), fit("ddp"))


SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "gpt2": {},
    "llama": {"intermediate_size": 32},
    "mixtral": {
        "intermediate_size": 32,
        "num_key_value_heads": 2,
        "experts_implementation": "eager",
    },
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_language_models_have_the_bits_that_ddp_gives(trainer, kind):
    def model():
        config = transformers.AutoConfig.for_model(kind, **SIZES, **ARCHITECTURES[kind])
        return transformers.AutoModelForCausalLM.from_config(config)

    def step(model, tokens):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    learner = rt.Learner(model=model, step=step, optimizer=sgd, precision="bf16")
    tokens = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(0))
    runners = (trainer(workers=2, strategy=strategy) for strategy in ("fsdp", "ddp"))
    helpers.assert_same_bits(*(r.fit(learner, DataLoader(tokens, 4)).model for r in runners))
