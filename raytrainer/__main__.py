"""Runs the command line as `python -m raytrainer`."""

from raytrainer.cli import main

main()
