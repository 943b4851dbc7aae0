"""Tests which events rank 0 sends again after the recorder has been replaced."""

from contextlib import closing

from raytrainer.tracking import events as ev
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.recorder import EventBatch, Recorder, RecorderConfig


def test_steps_that_a_new_recorder_drops_as_stale_are_sent_again():
    recorder = Recorder(RecorderConfig("call"))
    # Rank 1 reaches the new recorder first, and tells it of generation 2.
    recorder.receive(EventBatch("call", 2, [], recorder.receive(EventBatch("call", 2, []))))
    recorders = [Recorder(RecorderConfig("call"))]
    with closing(EventBuffer("call", lambda batch: recorders[-1].receive(batch))) as buffer:
        for number, generation in ((1, 1), (2, 1), (3, 2)):
            buffer.assign_rank(0, generation)
            buffer.record_step(ev.StepRecord(number, 1, 0.0, 1.0, 0.1, 1.0, 8, 1.0, False, 8.0))
            buffer.flush()
            recorders.append(recorder)
    done = (event for event in recorder.drain() if isinstance(event, ev.StepsDone))
    assert [step.step for event in done for step in event.steps] == [1, 2, 3]


def test_new_recorder_gets_the_full_history_before_any_later_row():
    recorders = [Recorder(RecorderConfig("call"))]
    with closing(EventBuffer("call", lambda batch: recorders[-1].receive(batch))) as buffer:
        for start in (0, 1):
            recorders.append(Recorder(RecorderConfig("call")))
            buffer.announce(ev.HistoryChanged(start=start, rows=({"step": start + 1},)))
            buffer.flush()
    first, *_ = recorders[-1].drain()
    assert (first.start, [row["step"] for row in first.rows]) == (0, [1, 2])


def test_former_rank_0_does_not_send_its_outdated_history():
    recorders = [Recorder(RecorderConfig("call"))]
    with closing(EventBuffer("call", lambda batch: recorders[-1].receive(batch))) as buffer:
        buffer.announce(ev.HistoryChanged(start=0, rows=({"step": 1},)))
        buffer.flush()
        buffer.assign_rank(1, generation=1)
        recorders.append(Recorder(RecorderConfig("call")))
        buffer.log("INFO", "still here")
        buffer.flush()
    assert list(map(type, recorders[-1].drain())) == [ev.LogLine]
