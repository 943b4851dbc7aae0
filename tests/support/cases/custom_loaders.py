"""Checks that custom loaders and samplers resume where they stopped."""

import helpers
from custom_objects import SOURCES, InPlace
from torch.utils.data import DataLoader


def assert_resumes_like_the_plain_loop(trainer, kind):
    """Stop one run twice. test_stateful_resumes.py tries more steps, each in a run of its own."""
    data, plain = SOURCES[kind]()
    for stop in (3, 4, None):  # At the end of an epoch, and within the next.
        callbacks = [helpers.stop_at(stop)] if stop else []
        result = trainer(name="r", epochs=3, callbacks=callbacks).fit(helpers.learner(), data)
        assert (result.steps, result.warnings) == (stop or 9, [])
        data = data if stop == 3 else SOURCES[kind]()[0]  # The same objects, and then new ones.
    helpers.assert_close(result.model, helpers.plain_loop(plain, epochs=3))


def assert_in_place_shuffle_resumes(trainer, samples):
    def fit(name, **settings):
        data = DataLoader(helpers.regression(samples), samples // 3 + 1, sampler=InPlace(samples))
        return trainer(name=name, epochs=3, **settings).fit(helpers.learner(), data)

    for stop in (3, 5, 7):
        assert fit("broken", callbacks=[helpers.stop_at(stop)]).steps == stop
    helpers.assert_same_bits(fit("broken").model, fit("unbroken").model)


QUICK_SOURCES = ["counting sampler", "own position", "shards"]
