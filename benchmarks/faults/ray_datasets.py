"""Builds the data of `chaos.py --ray-data` on each worker, from files that the driver wrote."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import training_data

import raytrainer as rt

EPOCH_STEPS = 235  # Long enough that most faults hit the middle of an epoch.
_KEPT_ROWS, _FILES = 16 * (EPOCH_STEPS - 1) + 5, 8


def write_files(folder):
    """Write the training rows as Parquet files, the same ones on every call."""
    folder.mkdir(exist_ok=True)
    inputs, labels = (
        tensor.numpy() for tensor in training_data.vectors(2 * _KEPT_ROWS, 16).tensors
    )
    for number, ids in enumerate(np.array_split(np.arange(len(labels)), _FILES)):
        columns = {"id": ids, "values": inputs[ids].tolist(), "label": labels[ids]}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet")


def train_data(folder):
    """Return the training pipeline, which drops the rows with an odd id and shuffles the rest."""
    import ray.data

    def stack(rows):
        inputs = np.stack(rows["values"]).astype(np.float32)
        return {"id": rows["id"], "inputs": inputs, "label": rows["label"]}

    os.environ["RAY_DATA_PARQUET_FOOTER_NUM_ACTORS"] = "1"  # Else each read starts eight processes.
    rows = ray.data.read_parquet(str(folder)).map_batches(stack)
    even_rows = rows.filter(lambda row: row["id"] % 2 == 0).repartition(_FILES)
    return rt.RayData(even_rows.random_shuffle(), batch_size=16, collate_fn=_collate)


def valid_data():
    """Return the validation data, as three in-memory blocks."""
    import ray.data

    pairs = training_data.vectors(559, 16)
    rows = [{"inputs": inputs.numpy(), "label": int(label)} for inputs, label in pairs]
    blocks = ray.data.from_items(rows, override_num_blocks=3)
    return rt.RayData(blocks, batch_size=64, collate_fn=_collate)


def _collate(rows):
    """Convert a batch of rows to (inputs, labels) tensors."""
    return torch.from_numpy(rows["inputs"]), torch.from_numpy(rows["label"])
