"""Trains as a user's script would. Its runs go to `runs` in the head's home folder."""

import argparse
from pathlib import Path

import recipe
from ray.train import ScalingConfig

import raytrainer as rt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--workers", type=int, help="by default, one for each host")
parser.add_argument("--only-on", metavar="ADDRESS", help="put two workers on this host")
parser.add_argument("--elastic", action="store_true")
parser.add_argument("--exact", action="store_true")
parser.add_argument("--strategy", default="ddp")
parser.add_argument("--hold", type=int)
args = parser.parse_args()

workers, recovery = args.workers, rt.Recovery()
if args.only_on:
    share = {"CPU": 0.5, f"node:{args.only_on}": 0.01}
    workers = ScalingConfig(num_workers=2, resources_per_worker=share)
if args.elastic:
    workers = ScalingConfig(num_workers=(1, 2))
    recovery = rt.Recovery(stall_seconds=10, spare_every=rt.Every(steps=3))

result = recipe.fit(
    exact=args.exact,
    name=args.name,
    storage_path=Path.home() / "runs",
    max_steps=args.steps,
    workers=workers,
    strategy=args.strategy,
    recovery=recovery,
    callbacks=[recipe.StepRecorder(args.name, args.hold)],
)
print(f"The script went on after {result.steps} steps")
