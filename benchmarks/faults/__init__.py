"""The parts of `chaos.py`: a training, the processes around it, the faults, and the checks."""
