"""`python -m raytrainer`."""

from raytrainer.cli import main

main()
