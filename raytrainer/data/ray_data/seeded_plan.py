"""Seeds a copy of a Ray dataset, so that its row order depends only on a seed and an epoch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.data import DataContext, FileShuffleConfig

SHUFFLE_OPERATORS = ("RandomShuffle", "RandomizeBlocks", "ShuffleBatches")

_MIN_READ_BLOCKS = 8  # Ray's own minimum is twice the cluster's CPUs.


def seeded_copy(pickled: bytes, seed: int, epoch: int) -> Any:
    """Unpickle a Ray dataset, and seed it to give the same rows in the same order on any cluster.

    Each random operation that the user left unseeded gets its own seed, derived from `seed`. Where
    Ray varies a seed with the number of executions so far, it sees `epoch` as that number.
    """
    dataset = cloudpickle.loads(pickled)
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context._execution_idx = epoch
    seeds = (int(np.random.default_rng([seed, n]).integers(1 << 31)) for n in count())
    for operator in operators(dataset):
        _seed_shuffle(operator, seeds)
        _seed_sample(operator, seeds, context)
        _seed_files(operator, seeds)
        _seed_expressions(operator, seeds)
        _fix_read_blocks(operator, context)
    return dataset


def operators(dataset: Any) -> list[Any]:
    """Return each logical operator of the dataset's plan once, after its inputs."""
    return list({id(op): op for op in dataset._logical_plan.dag.post_order_iter()}.values())


def class_name(operator: Any) -> str:
    """Return the class name of an operator or an expression."""
    return type(operator).__name__


def get_argument(operator: Any, name: str) -> Any:
    """Return the argument `name` of a Ray Data logical operator, or None if it has none.

    Older Ray versions store it as `_name`, which is also tried.
    """
    return getattr(operator, name, getattr(operator, f"_{name}", None))


def set_argument(operator: Any, name: str, value: Any) -> None:
    """Set the argument `name` of a Ray Data logical operator, even if the operator is frozen.

    Newer Ray versions freeze their operators.
    """
    is_private = f"_{name}" in vars(operator) and name not in vars(operator)
    object.__setattr__(operator, f"_{name}" if is_private else name, value)


def _with_seed(config: Any, seeds: Iterator[int]) -> Any:
    """Return `config` with the next of `seeds` filled in, unless it already has a seed.

    `config` is None, an integer seed or one of Ray Data's seed configurations.
    """
    if config is None:
        return next(seeds)
    if isinstance(config, int) or config.seed is not None:
        return config
    return dataclasses.replace(config, seed=next(seeds))


def _seed_shuffle(operator: Any, seeds: Iterator[int]) -> None:
    """Seed the operator if it is a shuffle that the user left unseeded."""
    if class_name(operator) not in SHUFFLE_OPERATORS:
        return
    name = "seed_config" if hasattr(operator, "seed_config") else "seed"
    config = get_argument(operator, name)
    if class_name(operator) == "ShuffleBatches" and config.reseed_after_execution:
        config = dataclasses.replace(config, seed=None)  # Ray has put the time in place of None.
    set_argument(operator, name, _with_seed(config, seeds))


def _seed_sample(operator: Any, seeds: Iterator[int], context: DataContext) -> None:
    """Seed the operator if it is a `Dataset.random_sample` that the user left unseeded.

    Ray implements that as a `map_batches` whose arguments are a seed and perhaps a `DataContext`.
    """
    function = get_argument(operator, "fn")
    if getattr(function, "__qualname__", "").startswith("Dataset.random_sample."):
        config, *contexts = get_argument(operator, "fn_args")
        set_argument(operator, "fn_args", (_with_seed(config, seeds), *(context for _ in contexts)))


def _seed_files(operator: Any, seeds: Iterator[int]) -> None:
    """Seed the file order if the operator is a Ray Data read that shuffles its files."""
    if factory := get_argument(operator, "shuffle_config_factory"):
        if (config := factory()) is not None:
            # For shuffle="files", Ray makes a new configuration from the time in each call.
            config = _with_seed(config if config is factory() else FileShuffleConfig(), seeds)
            set_argument(operator, "shuffle_config_factory", lambda: config)
        return
    source = get_argument(operator, "datasource")
    if getattr(source, "_file_metadata_shuffler", None) is not None:
        source._file_metadata_shuffler = np.random.default_rng(next(seeds))
    elif (config := getattr(source, "_shuffle", None)) == "files":
        source._shuffle = FileShuffleConfig(next(seeds))
    elif isinstance(config, FileShuffleConfig):
        source._shuffle = _with_seed(config, seeds)


def _seed_expressions(operator: Any, seeds: Iterator[int]) -> None:
    """Seed each `ray.data.expressions.random()` in a projection or a filter."""
    pending = [get_argument(operator, "exprs"), get_argument(operator, "predicate_expr")]
    while pending:
        value = pending.pop()
        if isinstance(value, list | tuple | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif class_name(value) == "RandomExpr":
            set_argument(value, "seed", _with_seed(value.seed, seeds))
        elif class_name(value).endswith("Expr") and class_name(value) != "LiteralExpr":
            pending += vars(value).values()


def _fix_read_blocks(operator: Any, context: DataContext) -> None:
    """Pin the number of blocks that a Ray Data read makes, so that it is equal on any cluster.

    The number is chosen as Ray would choose it, but ignoring the cluster's CPUs. It matters because
    the order of a shuffle depends on the blocks.
    """
    if class_name(operator) != "Read" or get_argument(operator, "parallelism") != -1:
        return
    source = get_argument(operator, "datasource_or_legacy_reader")
    size, blocks = source.estimate_inmemory_data_size(), context.read_op_min_num_blocks
    if size is not None and not np.isnan(size) and context.target_max_block_size:
        max_blocks = size // max(context.target_min_block_size, 1)
        blocks = int(max(min(blocks, max_blocks), size // context.target_max_block_size))
    set_argument(operator, "parallelism", max(blocks, _MIN_READ_BLOCKS))
    set_argument(operator, "num_outputs", max(blocks, _MIN_READ_BLOCKS))
