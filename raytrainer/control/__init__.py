"""The rules that decide when a run stops, validates, saves or changes its set of workers.

Nothing here starts a process or runs a model. `runtime/` does that, and acts on these decisions.
"""
