"""NCCL takes several ranks on one GPU if it believes that each is on a machine of its own."""

import os

os.environ["NCCL_HOSTID"] = str(os.getpid())
