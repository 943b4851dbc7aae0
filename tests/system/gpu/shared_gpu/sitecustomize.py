"""Lets several ranks share a GPU: NCCL allows it if each seems to be on a host of its own."""

import os

os.environ["NCCL_HOSTID"] = str(os.getpid())
