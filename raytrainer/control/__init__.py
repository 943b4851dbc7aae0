"""The rules that decide when a run stops, validates, saves or regroups its workers.

Nothing here starts a process or runs a model. `runtime/` does that, and acts on these decisions.
"""
