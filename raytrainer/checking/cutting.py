"""Whether a batch gives the same gradient however it is cut."""

from __future__ import annotations

from collections.abc import Callable

from raytrainer.checking import memory
from raytrainer.checking.bench import Bench, Setup
from raytrainer.checking.gradients import Meter, cut_steps, gap
from raytrainer.checking.report import Finding, Report
from raytrainer.checking.samples import Samples, lost_in_cutting
from raytrainer.data.feed import Piece
from raytrainer.state.model import keeping_modes, keeping_trained
from raytrainer.text import listed
from raytrainer.training.context import Callback, Context
from raytrainer.training.losses import misweighing

Pair = tuple[list[Piece], list[Piece]]  # One batch, in coarser and in finer pieces.


def check_cutting(bench: Bench, report: Report, steps: int) -> None:
    samples, pairs = _read(bench, steps)

    def probe(setup: Setup, context: Context, meter: Meter) -> None:
        before = memory.of_step(setup, context)
        repeats = meter.repeats(pairs[0][0], seed=0)
        if not repeats and (state := memory.changed(before, memory.of_step(setup, context))):
            message: str | None = (
                f"The step gives another gradient when it sees the same batch again: it remembers "
                f"in {listed(state)}. That changes once for each piece, and on each worker in its "
                f"own way. {memory.REMEDY}. What runs on from batch to batch belongs in the batch."
            )
        else:
            steady = repeats and not samples.random and meter.silence(pairs[0][0])
            message = _compare(meter, samples, pairs, steady)
            report.notes += [] if steady or message else [_hidden(samples)]
        report.findings += [Finding("cutting", message)] if message else []
        if meter.norms:
            report.notes.append(
                f"BatchNorm sees one piece at a time, so its statistics depend on the number of "
                f"workers. The rest was compared without those of {listed(list(meter.norms))}."
            )
        if meter.moved:
            report.notes.append(
                f"The forward pass changes {listed(meter.moved)}. All workers take the buffers of "
                "the first one, so these follow its pieces only."
            )

    if pairs:
        _after_a_step(bench, probe)
    report.notes = list(dict.fromkeys(report.notes))  # Phases may give the same.


def is_steady(bench: Bench) -> bool:
    """Whether neither random draws nor BatchNorm would set two cuts of a batch apart."""
    (samples, pairs), verdicts = _read(bench, 1), []

    def probe(setup: Setup, context: Context, meter: Meter) -> None:
        verdicts.append(meter.repeats(pairs[0][0], seed=1) and not meter.norms)

    if pairs and not (samples.random or samples.augmented):
        _after_a_step(bench, probe)
    return bool(verdicts) and all(verdicts)


def _read(bench: Bench, count: int) -> tuple[Samples, list[Pair]]:
    """In the user's own cut and a finer one, so that they fit in memory. Or none, if never cut."""
    samples, micro = Samples(bench.given.settings.seed, count), bench.given.learner.micro_batch_size
    with bench.fresh() as setup:
        coarse = samples.read(setup.data["train"], max(micro, 2) if type(micro) is int else None)
    if (largest := max((piece.samples for batch in coarse for piece in batch), default=0)) < 2:
        return samples, []
    with bench.fresh() as setup:
        fine = samples.read(setup.data["train"], -(-largest // 2))
    return samples, list(zip(coarse, fine, strict=False))


def _after_a_step(bench: Bench, probe: Callable[[Setup, Context, Meter], None]) -> None:
    """By then the callbacks have set up what the step needs, and no layer is still at zero."""

    class Probing(Callback):
        def on_step_end(self, context: Context) -> None:
            for step in cut_steps(setup.learner):
                with keeping_modes(context.model), keeping_trained(context.model):
                    probe(setup, context, Meter(setup.learner, step, context))
            context.stop("checked")

    with bench.fresh() as setup:
        bench.fit(setup, Probing(), checkpoints=None)


def _compare(meter: Meter, samples: Samples, pairs: list[Pair], steady: bool) -> str | None:
    """Unless the step is `steady`, only the loss's own graph can tell of a fault."""
    over, weighing = [], None
    for number, (coarse, fine) in enumerate(pairs):
        expected = meter(coarse)
        try:
            found = gap(expected, meter(fine))
        except Exception as error:
            return (
                f"The step fails on pieces of {_sizes(fine)}: {type(error).__name__}: {error}. "
                "Let it take any number of samples, or wrap the loader in rt.WholeBatches."
            )
        over += [(found, number)] if found.size > meter.tolerance else []
        weighing = weighing or misweighing(meter.reductions)
    if not (steady and over):
        return weighing
    worst, number = max(over)
    if len(over) == 1 < len(pairs) and worst.size < 10 * meter.tolerance:
        return weighing  # Rounding can flip a ReLU in one batch.
    return (
        f"The gradient of {worst.name} changes by {worst.size:.1%} when batch {number + 1} is cut "
        f"into {_sizes(pairs[number][1])}. {_cause(samples.collate, pairs[number], weighing)}"
    )


def _cause(collate: str | None, pair: Pair, weighing: str | None) -> str:
    causes = [weighing] if weighing else []
    if collate and (lost := lost_in_cutting(*pair)):
        causes.append(
            f"{collate} makes something else of the pieces: {lost}. If a batch's samples belong "
            "together, wrap the loader in rt.WholeBatches. If that is padding, mask it, and give "
            "the tokens that count as rt.Output(loss, weight=...)."
        )
    return " ".join(causes) or (
        f"The step{f' or {collate}' if collate else ''} lets a batch's samples depend on each "
        "other, or the loss is no mean over them. Give what it is a mean over as "
        "rt.Output(loss, weight=...). If the samples belong together, wrap the loader in "
        "rt.WholeBatches, or gather them under Learner(lockstep=True)."
    )


def _hidden(samples: Samples) -> str:
    return (
        f"{samples.collate if samples.random else 'The step'} draws random numbers, so a cut "
        "batch could not be compared with the whole. If a batch's samples belong together, wrap "
        "the loader in rt.WholeBatches."
    )


def _sizes(pieces: list[Piece]) -> str:
    sizes = [str(piece.samples) for piece in pieces]
    return f"{' + '.join(sizes if len(sizes) < 5 else [*sizes[:3], '...'])} samples"
