"""What rank 0 sends again when the recorder has been replaced."""

from contextlib import closing

from raytrainer.tracking import events as ev
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.recorder import EventBatch, Recorder, RecorderConfig


def test_steps_that_a_new_recorder_drops_as_an_old_generations_are_sent_again():
    recorder = Recorder(RecorderConfig("call"))
    recorder.receive(
        EventBatch("call", 2, [], recorder.receive(EventBatch("call", 2, [])))
    )  # By rank 1.
    takers = [Recorder(RecorderConfig("call"))]
    with closing(EventBuffer("call", lambda delivery: takers[-1].receive(delivery))) as outbox:
        for number, generation in ((1, 1), (2, 1), (3, 2)):
            outbox.assign_rank(0, generation)
            outbox.record_step(ev.StepRecord(number, 1, 0.0, 1.0, 0.1, 1.0, 8, 1.0, False, 8.0))
            outbox.flush()
            takers.append(recorder)
    done = (event for event in recorder.drain() if isinstance(event, ev.StepsDone))
    assert [step.step for event in done for step in event.steps] == [1, 2, 3]


def test_a_new_recorder_gets_the_whole_history_before_any_later_row():
    recorders = [Recorder(RecorderConfig("call"))]
    with closing(EventBuffer("call", lambda delivery: recorders[-1].receive(delivery))) as outbox:
        for start in (0, 1):
            recorders.append(Recorder(RecorderConfig("call")))
            outbox.announce(ev.HistoryChanged(start=start, rows=({"step": start + 1},)))
            outbox.flush()
    first, *_ = recorders[-1].drain()
    assert (first.start, [row["step"] for row in first.rows]) == (0, [1, 2])


def test_a_worker_that_was_rank_0_does_not_send_its_outdated_history():
    recorders = [Recorder(RecorderConfig("call"))]
    with closing(EventBuffer("call", lambda delivery: recorders[-1].receive(delivery))) as outbox:
        outbox.announce(ev.HistoryChanged(start=0, rows=({"step": 1},)))
        outbox.flush()
        outbox.assign_rank(1, generation=1)
        recorders.append(Recorder(RecorderConfig("call")))
        outbox.log("INFO", "still here")
        outbox.flush()
    assert list(map(type, recorders[-1].drain())) == [ev.LogLine]
