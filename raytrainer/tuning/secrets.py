"""Keeps secrets out of the files that Ray Tune writes.

Tune stores each trial's config, its errors, the searcher and the filesystem without redaction. So
Tune gets a search space with placeholders in place of secrets, and the real values reach the trials
through Ray's memory. A placeholder names the secret's position in the search space, so a resumed
sweep takes the value that the script now has at that position.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import pickle
import traceback
import uuid
from collections import UserString
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.tune.search.sample import Categorical, Domain, Function

from raytrainer.errors import ConfigError, TrainingError
from raytrainer.redaction import (
    HIDDEN,
    is_secret,
    redact,
    redact_error,
    register_named_secrets,
    secrets_in,
)
from raytrainer.storage.files import Files

_TRIAL_METHODS = ("setup", "reset_config", "step", "save_checkpoint", "load_checkpoint", "cleanup")
_filesystems: dict[str, Any] = {}  # The key is the path of the sweep that is stored on it.


class Secrets:
    """Swaps the secrets in a search space for placeholders, and back again in a trial's config.

    Tune stores only the placeholders. This object is sent to the trials, but never written to disk.
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        # This actor holds the secrets that `sample_from` returns after this object was pickled.
        self._actor_name = f"raytrainer-{uuid.uuid4().hex}"
        self._actor: Any = None

    def hide(self, space: Mapping[str, Any]) -> dict[str, Any]:
        """Return the search space with a placeholder for each secret or object that holds one."""
        register_named_secrets(_with_choices_as_lists(dict(space)))
        return dict(self._hide(dict(space), "", "", self._values))

    def reveal(self, config: Any) -> Any:
        """Return a trial's config with each placeholder replaced by the secret that it stands for.

        Raises `ConfigError` if the current search space no longer has that secret.
        """
        if isinstance(config, str | UserString) and config.startswith(f"{HIDDEN}("):
            key = str(config)
            if key not in self._values and self._actor_name in key:
                return ray.get(ray.get_actor(self._actor_name).get.remote(key))
            if key not in self._values:
                raise ConfigError(f"A stored trial needs the secret {key}, which the space lacks")
            return copy.deepcopy(self._values[key])
        if type(config) is dict:
            return {key: self.reveal(item) for key, item in config.items()}
        return type(config)(map(self.reveal, config)) if type(config) in (list, tuple) else config

    def reveal_results(self, grid: tune.ResultGrid) -> None:
        """Replace the placeholders in the configs of Tune's results with the real secrets.

        Only `grid` changes, not the stored files.
        """
        for metrics in (grid[number].metrics or {} for number in range(len(grid))):
            for name, value in metrics.get("config", {}).items():
                with contextlib.suppress(ConfigError):  # An earlier call sampled this secret.
                    metrics["config"] = metrics["config"] | {name: self.reveal(value)}

    @contextlib.contextmanager
    def guard_tune_files(self, files: Files, config: tune.TuneConfig) -> Iterator[None]:
        """Keep the storage filesystem's credentials out of what Tune pickles inside the block.

        Raises `ConfigError` if Tune's searcher or scheduler holds a secret, since Tune stores both.
        """
        for name, component in (("search", config.search_alg), ("scheduler", config.scheduler)):
            if _pickles_a_secret(component):
                raise ConfigError(
                    f"{name} holds a secret, and Tune would store it. Give the secret in the "
                    "space only, or read it from the environment in `build`."
                )
        with contextlib.nullcontext() if files.is_local else _pickling_filesystem_by_name(files):
            try:
                yield
            finally:
                if self._actor is not None:
                    ray.kill(self._actor)

    def _hide(self, value: Any, name: str, path: str, values: dict[str, Any]) -> Any:
        """Return `value` with placeholders for its secrets, and add the originals to `values`.

        `value` is part of a search space. `name` is the nearest dict key above it, and `path` is
        its full position in the search space.
        """
        if isinstance(value, dict):
            keeps_name = is_secret(name, value) or "grid_search" in value
            hidden = {
                key: self._hide(item, name if keeps_name else str(key), f"{path}/{key}", values)
                for key, item in value.items()
            }
            return value if all(hidden[key] is value[key] for key in value) else hidden
        if isinstance(value, list | tuple):
            items = [self._hide(item, name, f"{path}/{n}", values) for n, item in enumerate(value)]
            is_unchanged = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_unchanged else items if isinstance(value, list) else tuple(items)
        if isinstance(value, Categorical):
            hidden_domain = copy.copy(value)
            hidden_domain.categories = self._hide(value.categories, name, path, values)
            return hidden_domain
        if isinstance(value, Function):

            def sample(config: Any) -> Any:
                return self._hide_sampled(value.sample(config=self.reveal(config)), name, path)

            return tune.sample_from(sample)
        key = f"{HIDDEN}({path[1:]})"
        if isinstance(value, Domain) or not _is_or_holds_secret(name, value):
            if values is self._values and isinstance(value, str | None):
                values[key] = value  # The value may have been a secret when a stored trial began.
            return value
        values[key] = value
        # Tune resolves other objects than these by their place, also in sweeps stored earlier.
        return key if isinstance(value, str | int | float) else UserString(key)

    def _hide_sampled(self, value: Any, name: str, path: str) -> Any:
        """Return a value drawn by `tune.sample_from` with placeholders for its secrets.

        The secrets go to a Ray actor, from which the trials fetch them.
        """
        register_named_secrets({name: value})
        new_values: dict[str, Any] = {}
        hidden = self._hide(
            value, name, f"{path}/{self._actor_name}/{len(self._values)}", new_values
        )
        if new_values:
            if self._actor is None:
                actor: Any = ray.remote(_SampledSecrets)
                self._actor = actor.options(name=self._actor_name, num_cpus=0).remote()
            self._values |= new_values
            ray.get(self._actor.update.remote(new_values))
        return hidden


class _SampledSecrets:
    """Holds, as a Ray actor, the secrets that `tune.sample_from` draws, for the trials to fetch."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def update(self, values: dict[str, Any]) -> None:
        """Store secrets, each keyed by the placeholder that replaces it in a trial's config."""
        self._values |= values

    def get(self, key: str) -> Any:
        """Return the secret that the placeholder `key` replaces in a trial's config."""
        return self._values[key]


def guard_trainable(trainable: type[tune.Trainable], files: Files) -> type[tune.Trainable]:
    """Return a subclass of a Tune trainable whose errors hold no secrets.

    The subclass also brings the sweep's remote filesystem to the trial's process, where
    `filesystem_of` finds it. Tune's own pickles hold only the sweep's path, not the credentials.
    """
    methods = {name: _with_redacted_errors(getattr(trainable, name)) for name in _TRIAL_METHODS}
    registration = (
        None if files.is_local else _FilesystemRegistration(str(files), cloudpickle.dumps(files.fs))
    )
    return type(trainable.__name__, (trainable,), {**methods, "_filesystem": registration})


def _with_redacted_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a trainable's method, so that the errors that Tune stores from it hold no secret."""

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except Exception as error:
            redact_error(error)
            text = "".join(traceback.format_exception(error))
            if redact(text) == text and not _pickles_a_secret(error):
                raise
        raise TrainingError(text.rstrip())  # The secret is in a line of source, or an attribute.

    return call


def _with_choices_as_lists(value: Any) -> Any:
    """Return a search space with each `choice` and `grid_search` replaced by its list of values."""
    if isinstance(value, Categorical):
        value = value.categories
    elif isinstance(value, dict) and "grid_search" in value:
        value = value["grid_search"]
    if isinstance(value, dict):
        return {key: _with_choices_as_lists(item) for key, item in value.items()}
    return list(map(_with_choices_as_lists, value)) if isinstance(value, list) else value


def _is_or_holds_secret(name: str, value: Any) -> bool:
    """Return whether a value is a secret by its name, or contains one in its text or pickle."""
    if value is None or isinstance(value, bool | int | float):
        return is_secret(name, value)
    text = str(value)
    is_text = isinstance(value, str)
    return (
        is_secret(name, value) or redact(text) != text or (not is_text and _pickles_a_secret(value))
    )


def _pickles_a_secret(value: Any) -> bool:
    """Return whether the value's pickle contains a known secret."""
    with contextlib.suppress(Exception):  # Tune cannot store it either.
        return bool(secrets_in(cloudpickle.dumps(value)))
    return False


class _FilesystemRegistration:
    """Carries a sweep's filesystem, with its credentials, to the processes that run trials.

    Building or unpickling this object adds the filesystem to the table that `filesystem_of` reads.
    """

    def __init__(self, name: str, pickled: bytes) -> None:
        self._arguments = name, pickled
        _filesystems[name] = pickle.loads(pickled)

    def __reduce__(self) -> tuple[Any, ...]:
        return _FilesystemRegistration, self._arguments


# Stored sweeps pickle this function by its module and name, so it cannot be moved or renamed.
def filesystem_of(name: str) -> Any:
    """Return the filesystem that this process holds for the sweep stored at the path `name`.

    Tune's pickles contain a call of this function in place of the filesystem and its credentials.
    If this process holds none, the result is `None`, and Tune supplies a filesystem when it
    restores the sweep.
    """
    return _filesystems.get(name)


@contextlib.contextmanager
def _pickling_filesystem_by_name(files: Files) -> Iterator[None]:
    """Make pickles written in the block omit the sweep's filesystem, and so its credentials.

    They hold the sweep's path instead, by which `filesystem_of` finds the filesystem on loading.
    """
    sweep_filesystem, filesystem_type, name = files.fs, type(files.fs), str(files)
    _filesystems[name] = sweep_filesystem
    table: Any = copyreg.dispatch_table
    previous_reducer = table.get(filesystem_type)

    def reduce(filesystem: Any) -> Any:
        if filesystem is sweep_filesystem or filesystem.equals(sweep_filesystem):
            return filesystem_of, (name,)
        return previous_reducer(filesystem) if previous_reducer else filesystem.__reduce__()

    table[filesystem_type] = reduce
    try:
        yield
    finally:
        del table[filesystem_type]
        table.update({filesystem_type: previous_reducer} if previous_reducer else {})
