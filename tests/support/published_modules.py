"""Builds small instances of LightningModules that others have published, with data for them.

Each builder returns a module and the data for `fit`. With `random=False`, the constructors'
arguments turn off dropout and shuffling, whose draws differ from Lightning's.
"""

import numpy as np
import pandas as pd
import pytorch_forecasting as forecasting
import torch
from lightning.pytorch.demos import boring_classes as demos, lstm, transformer
from neuralforecast import models as nixtla, tsdataset
from torch.utils.data import DataLoader, TensorDataset

BUILDERS = {}


def builder(function):
    """Enter a builder in `BUILDERS`, seeded so that each call gives the same."""

    def seeded(random=False):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return function(random)

    BUILDERS[function.__name__] = seeded
    return function


def vectors(samples, random=False):
    return DataLoader(demos.RandomDataset(32, samples), batch_size=8, shuffle=random)


@builder
def boring(random):
    return demos.BoringModel(), vectors(21, random), vectors(13)


@builder
def boring_with_data_module(random):
    return demos.BoringModel(), demos.BoringDataModule()


@builder
def boring_with_manual_optimization(random):
    return demos.ManualOptimBoringModel(), vectors(21, random), vectors(13)


@builder
def demo(random):
    return demos.DemoModel(), vectors(21, random)


def with_own_text(module, random):
    """Return a language model of the demos with text of our own, in place of its download."""
    module.prepare_data = lambda: None
    tokens = torch.randint(20, (12, 6))
    return module, DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), 4, shuffle=random)


@builder
def demo_transformer(random):
    module = transformer.LightningTransformer(20)
    module.model = transformer.Transformer(20, 8, 2, 8, 1, dropout=0.2 * random)
    return with_own_text(module, random)


@builder
def demo_lstm(random):
    module = lstm.LightningLSTM(20)
    module.model = lstm.SimpleLSTM(20, 8, 8, 2, dropout=0.2 * random)
    return with_own_text(module, random)


def sales():
    """Return a table of three short time series, with a covariate that is known in advance."""
    generator, time = np.random.default_rng(0), np.tile(np.arange(24), 3)
    noise, price = generator.normal(size=(2, len(time)))
    volume = 3 + np.sin(time / 2) + 0.3 * price + 0.1 * noise
    shop = np.repeat(["a", "b", "c"], 24)
    return pd.DataFrame({"time": time, "shop": shop, "volume": volume, "price": price})


def forecaster(model, random, data=None, **arguments):
    """Build one of pytorch-forecasting's models and its loaders, as its tutorials do."""
    table = sales()
    covariates = {"static_categoricals": ["shop"], "time_varying_known_reals": ["price"]}
    training = forecasting.TimeSeriesDataSet(
        table[table.time < 15],
        time_idx="time",
        target="volume",
        group_ids=["shop"],
        max_encoder_length=6,
        max_prediction_length=3,
        time_varying_unknown_reals=["volume"],
        **covariates if data is None else data,
    )
    validation = forecasting.TimeSeriesDataSet.from_dataset(
        training, table, min_prediction_idx=18, stop_randomization=True
    )
    if not random:
        arguments = {"dropout": 0.0, "optimizer": "sgd", "learning_rate": 0.03} | arguments
    return (
        model.from_dataset(training, **arguments),
        training.to_dataloader(train=True, batch_size=7, shuffle=random),
        validation.to_dataloader(train=False, batch_size=5),
    )


@builder
def temporal_fusion_transformer(random):
    data = {
        "static_categoricals": ["shop"],
        "time_varying_known_reals": ["price"],
        "min_encoder_length": 4,
        "min_prediction_length": 2,
    }
    return forecaster(forecasting.TemporalFusionTransformer, random, data, hidden_size=8)


@builder
def deep_ar(random):
    # The other metrics would be those of a random forecast.
    metrics = {} if random else {"logging_metrics": torch.nn.ModuleList()}
    return forecaster(forecasting.DeepAR, random, **metrics)


@builder
def n_beats(random):
    return forecaster(forecasting.NBeats, random, {}, widths=[8, 8], backcast_loss_ratio=0.5)


@builder
def n_hits(random):
    data = {"time_varying_known_reals": ["price"]}  # Static covariates would always get dropout.
    return forecaster(forecasting.NHiTS, random, None if random else data, hidden_size=8)


@builder
def decoder_mlp(random):
    return forecaster(forecasting.DecoderMLP, random, hidden_size=8)


@builder
def recurrent_network(random):
    return forecaster(forecasting.RecurrentNetwork, random)


@builder
def tide(random):
    return forecaster(
        forecasting.TiDEModel, random, input_chunk_length=6, output_chunk_length=3, hidden_size=8
    )


def neural_forecaster(model, random, **arguments):
    """Build one of neuralforecast's models and its data module, as its `fit` does."""
    table = sales().rename(columns={"shop": "unique_id", "time": "ds", "volume": "y"})
    copies = [table.assign(unique_id=table.unique_id + str(n), y=table.y + n) for n in range(3)]
    dataset = tsdataset.TimeSeriesDataset.from_df(pd.concat(copies).drop(columns="price"))[0]
    if not random:
        arguments |= {"windows_batch_size": None, "optimizer": torch.optim.SGD}
    module = model(h=3, input_size=6, learning_rate=0.03, **arguments)
    module.val_size, module.test_size = 3, 0
    return module, tsdataset.TimeSeriesDataModule(dataset, 3, 5, shuffle_train=random)


@builder
def neuralforecast_mlp(random):
    return neural_forecaster(nixtla.MLP, random, hidden_size=8)


@builder
def neuralforecast_lstm(random):
    sizes = {"encoder_hidden_size": 8, "decoder_hidden_size": 8}
    return neural_forecaster(nixtla.LSTM, random, scaler_type="robust", **sizes)
