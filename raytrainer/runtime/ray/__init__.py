"""The Ray back end: actors, their placement, and recovery from lost workers.

A "private Ray" is a local Ray instance that raytrainer starts when it finds no cluster. A "trainer
call" is one invocation of `fit`, `evaluate` or `predict`, and an "RPC" is a call of an actor's
method.
"""
