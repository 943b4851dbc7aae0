"""Keeps secrets out of the files that Ray Tune writes.

Tune stores each trial's config, its errors, the searcher and the filesystem as they are. So it
gets placeholders, and the values reach the trials through Ray's memory. A placeholder names its
place in the space, so a resumed sweep takes the value that the script gives it now.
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
from raytrainer.redaction import HIDDEN, is_secret, redact, redact_error, remember_named, secrets_in
from raytrainer.storage.files import Files

_TRIAL_METHODS = ("setup", "reset_config", "step", "save_checkpoint", "load_checkpoint", "cleanup")
_filesystems: dict[str, Any] = {}  # By the path of the sweep that is stored on it.


class Secrets:
    """The values behind a space's placeholders. It travels to the trials, and is never stored."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        # The actor that holds what `sample_from` functions return after the trials have this.
        self._actor_name = f"raytrainer-{uuid.uuid4().hex}"
        self._actor: Any = None

    def hide(self, space: Mapping[str, Any]) -> dict[str, Any]:
        """Return the space with a placeholder for each secret, and for each object that has one."""
        remember_named(_with_choices_as_lists(dict(space)))
        return dict(self._hide(dict(space), "", "", self._values))

    def reveal(self, config: Any) -> Any:
        """Return a config with the real values. Raises `ConfigError` if the space lacks one."""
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
        """Give the results their real configs, in memory only."""
        for metrics in (grid[number].metrics or {} for number in range(len(grid))):
            for name, value in metrics.get("config", {}).items():
                with contextlib.suppress(ConfigError):  # An earlier call has sampled it.
                    metrics["config"] = metrics["config"] | {name: self.reveal(value)}

    @contextlib.contextmanager
    def guarding(self, files: Files, config: tune.TuneConfig) -> Iterator[None]:
        """Enclose Tune's run. Raises `ConfigError` if its searcher or scheduler holds a secret."""
        for name, given in (("search", config.search_alg), ("scheduler", config.scheduler)):
            if _pickles_a_secret(given):
                raise ConfigError(
                    f"{name} holds a secret, and Tune would store it. Give the secret in the "
                    "space only, or read it from the environment in `build`."
                )
        with contextlib.nullcontext() if files.local else _pickled_by_name(files):
            try:
                yield
            finally:
                if self._actor is not None:
                    ray.kill(self._actor)

    def _hide(self, value: Any, name: str, path: str, into: dict[str, Any]) -> Any:
        """`name` is the nearest key above `value`, and `path` the whole way to it."""
        if isinstance(value, dict):
            inside = is_secret(name, value) or "grid_search" in value
            hidden = {
                key: self._hide(item, name if inside else str(key), f"{path}/{key}", into)
                for key, item in value.items()
            }
            return value if all(hidden[key] is value[key] for key in value) else hidden
        if isinstance(value, list | tuple):
            items = [self._hide(item, name, f"{path}/{n}", into) for n, item in enumerate(value)]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else items if isinstance(value, list) else tuple(items)
        if isinstance(value, Categorical):
            twin = copy.copy(value)
            twin.categories = self._hide(value.categories, name, path, into)
            return twin
        if isinstance(value, Function):

            def sample(config: Any) -> Any:
                return self._hide_sampled(value.sample(config=self.reveal(config)), name, path)

            return tune.sample_from(sample)
        key = f"{HIDDEN}({path[1:]})"
        if isinstance(value, Domain) or not _is_or_holds_secret(name, value):
            if into is self._values and isinstance(value, str | None):
                into[key] = value  # It may have been a secret when a stored trial began.
            return value
        into[key] = value
        # Tune resolves other objects than these by their place, also in sweeps stored earlier.
        return key if isinstance(value, str | int | float) else UserString(key)

    def _hide_sampled(self, value: Any, name: str, path: str) -> Any:
        remember_named({name: value})
        late: dict[str, Any] = {}
        hidden = self._hide(value, name, f"{path}/{self._actor_name}/{len(self._values)}", late)
        if late:
            if self._actor is None:
                actor: Any = ray.remote(_Sampled)
                self._actor = actor.options(name=self._actor_name, num_cpus=0).remote()
            self._values |= late
            ray.get(self._actor.update.remote(late))
        return hidden


class _Sampled:
    """An actor that hands the secrets from `sample_from` functions to the trials."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def update(self, values: dict[str, Any]) -> None:
        self._values |= values

    def get(self, key: str) -> Any:
        return self._values[key]


def guarded(trainable: type[tune.Trainable], files: Files) -> type[tune.Trainable]:
    """Return a trainable whose errors hold no secret, and whose process knows the filesystem."""
    methods = {name: _with_clean_errors(getattr(trainable, name)) for name in _TRIAL_METHODS}
    known = None if files.local else _Registration(str(files), cloudpickle.dumps(files.fs))
    return type(trainable.__name__, (trainable,), {**methods, "_filesystem": known})


def _with_clean_errors(method: Callable[..., Any]) -> Callable[..., Any]:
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
    if isinstance(value, Categorical):
        value = value.categories
    elif isinstance(value, dict) and "grid_search" in value:
        value = value["grid_search"]
    if isinstance(value, dict):
        return {key: _with_choices_as_lists(item) for key, item in value.items()}
    return list(map(_with_choices_as_lists, value)) if isinstance(value, list) else value


def _is_or_holds_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool | int | float):
        return is_secret(name, value)
    text = str(value)
    is_text = isinstance(value, str)
    return (
        is_secret(name, value) or redact(text) != text or (not is_text and _pickles_a_secret(value))
    )


def _pickles_a_secret(value: Any) -> bool:
    with contextlib.suppress(Exception):  # Tune cannot store it either.
        return bool(secrets_in(cloudpickle.dumps(value)))
    return False


class _Registration:
    """Registers a sweep's filesystem in each process that builds or unpickles this."""

    def __init__(self, name: str, pickled: bytes) -> None:
        self._arguments = name, pickled
        _filesystems[name] = pickle.loads(pickled)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, self._arguments


def filesystem_of(name: str) -> Any:
    """Stored sweeps refer to this function. Tune replaces `None` when it restores one."""
    return _filesystems.get(name)


@contextlib.contextmanager
def _pickled_by_name(files: Files) -> Iterator[None]:
    """Inside the block, a pickle of the sweep's filesystem has a name in place of credentials."""
    own, kind, name = files.fs, type(files.fs), str(files)
    _filesystems[name] = own
    table: Any = copyreg.dispatch_table
    before = table.get(kind)

    def reduce(filesystem: Any) -> Any:
        if filesystem is own or filesystem.equals(own):
            return filesystem_of, (name,)
        return before(filesystem) if before else filesystem.__reduce__()

    table[kind] = reduce
    try:
        yield
    finally:
        del table[kind]
        table.update({kind: before} if before else {})
