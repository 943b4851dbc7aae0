"""The command line, from launch: `show`, `stop` of a run on two workers, and `watch` of a run of
a million steps until its whole curve is drawn.
"""

import os
import pty
import subprocess
import sys
import threading
import time

import harness
import report

STEPS = 1_001_000  # Just past the last label of the x axis, which shows that all are drawn.
COMMAND = [sys.executable, "-m", "raytrainer"]


def timed(*arguments):
    began = time.perf_counter()
    subprocess.run([*COMMAND, *arguments], check=True)
    harness.record(command=arguments[0], seconds=time.perf_counter() - began)


def watch(path):
    ours, theirs = pty.openpty()
    began, seen = time.perf_counter(), b""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", *COMMAND, "watch", path], **streams) as process:
        while b" 1000k " not in seen:
            seen += os.read(ours, 1 << 16)
        harness.record(command="watch", seconds=time.perf_counter() - began)
        process.kill()


def measure(storage_path, repeats):
    from contenders.with_raytrainer import learner
    from workloads import Run

    import raytrainer as rt
    from raytrainer.storage import layout
    from raytrainer.storage.files import Files
    from raytrainer.tracking.tables import TableWriter

    run, name = Run("raytrainer", "mlp", 1000), layout.fresh_name()
    files = Files.at(storage_path) / name

    class StopOnceRunning:
        def handle(self, events):
            if any(isinstance(event, rt.RunStarted) for event in events):
                stopper.start()

        def close(self):
            stopper.join()

    for _ in range(repeats):
        stopper = threading.Timer(3, timed, ["stop", files.uri])
        trainer = rt.Trainer(name=name, storage_path=storage_path, epochs=10**6, workers=2)
        trainer.progress = StopOnceRunning()
        done = trainer.fit(learner(run.model), run.loader).steps
    rows = [
        (n, n // 1000, 0.0, 1 / n, 0.1, 1.0, 64, 1e4, False) for n in range(done + 1, STEPS + 1)
    ]
    TableWriter(files, layout.STEPS).append(rows)
    for _ in range(repeats):
        timed("show", files.uri)
        watch(files.uri)


def main():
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
