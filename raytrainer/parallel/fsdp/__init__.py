"""`"fsdp"`: each worker holds some rows of each parameter. Read `model.py` first."""
