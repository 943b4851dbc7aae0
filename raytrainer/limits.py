"""Bounds far above real use, so that a runaway program fails early and clearly."""

METRIC_NAME_LENGTH = 200
METRIC_NAMES = 10_000
TEXT_LENGTH = 100_000
IMAGE_SIDE = 4096  # Pixels.
MEDIA_PER_NAME = 2_000  # Images, histograms and texts that a run stores.
MEDIA_ITEMS = 20_000
MEDIA_BYTES = 2 << 30
JSON_BYTES = 16 << 20  # `run.json`, a manifest and the other small JSON files.
PARAMS_BYTES = JSON_BYTES * 3 // 4
STATE_BYTES = 1 << 30  # A checkpoint's `state.json`, and the history.
METRIC_OUTPUT_BYTES = 512 << 20  # One split's outputs, for metric functions that are no means.
METRIC_SMALL_OUTPUT_BYTES = 16 << 20  # Up to this size they are kept for means too.
