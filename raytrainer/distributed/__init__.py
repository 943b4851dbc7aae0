"""Process groups, gradient all-reduce and the data-parallel strategies (DDP, ZeRO-1, FSDP).

This package moves tensors between ranks. `control` decides when the ranks stop, save or regroup,
and `runtime` starts their processes.
"""
