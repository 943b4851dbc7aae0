"""Measure how long the commands `show`, `stop` and `watch` take from launch.

`stop` is timed on a run with two workers. `show` and `watch` are timed on a run of a million steps,
`watch` until its whole curve is drawn. There is no baseline; `--storage-path` compares kinds of
storage.

    python benchmarks/cli_latency.py --repeats 3
"""

import os
import pty
import subprocess
import sys
import threading
import time

import harness
import report

STEPS = 1_001_000  # Just past the axis label "1000k", which appears once all steps are drawn.
COMMAND = [sys.executable, "-m", "raytrainer"]


def time_command(*arguments):
    """Run a raytrainer command to its end, and record its seconds."""
    start = time.perf_counter()
    subprocess.run([*COMMAND, *arguments], check=True)
    harness.record(command=arguments[0], seconds=time.perf_counter() - start)


def time_watch(path):
    """Run `watch` in a pseudo-terminal, and record the seconds until all steps are drawn."""
    master_fd, terminal_fd = pty.openpty()
    start, output = time.perf_counter(), b""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
    with subprocess.Popen(["setsid", "--ctty", *COMMAND, "watch", path], **streams) as process:
        while b" 1000k " not in output:
            output += os.read(master_fd, 1 << 16)
        harness.record(command="watch", seconds=time.perf_counter() - start)
        process.kill()


def measure(storage_path, repeats):
    """Time `stop` on a live run, pad the run to a million steps, and time `show` and `watch`."""
    from contenders.with_raytrainer import learner
    from workloads import Run

    import raytrainer as rt
    from raytrainer.storage import layout
    from raytrainer.storage.files import Files
    from raytrainer.tracking.tables import TableWriter

    run, name = Run("raytrainer", "mlp", 1000), layout.generate_name()
    files = Files.at(storage_path) / name

    class StopOnceRunning:
        """Starts the timer that runs `stop`, as soon as the run has started."""

        def handle(self, events):
            if any(isinstance(event, rt.RunStarted) for event in events):
                stopper.start()

        def close(self):
            stopper.join()

    for _ in range(repeats):
        stopper = threading.Timer(3, time_command, ["stop", files.uri])
        trainer = rt.Trainer(name=name, storage_path=storage_path, epochs=10**6, workers=2)
        trainer.progress = StopOnceRunning()
        steps_done = trainer.fit(learner(run.model), run.loader).steps
    rows = [
        (n, n // 1000, 0.0, 1 / n, 0.1, 1.0, 64, 1e4, False, 64.0)
        for n in range(steps_done + 1, STEPS + 1)
    ]
    TableWriter(files, layout.STEPS).append(rows)
    for _ in range(repeats):
        time_command("show", files.uri)
        time_watch(files.uri)


def main():
    """Launch the measurement, and print the time of each command."""
    parser = report.parser(__doc__, repeats=3)
    parser.add_argument("--storage-path", default="runs", help="a URI; else a scratch folder")
    records = harness.launch("cli_latency:measure", **vars(parser.parse_args())).records
    rows = [
        [command, report.spread([row["seconds"] for row in records if row["command"] == command])]
        for command in ("show", "stop", "watch")
    ]
    report.table(["command", "seconds"], rows)


if __name__ == "__main__":
    main()
