"""Fingerprints that tell whether a stored result came from the same model, code and data.

The result may be a run, a sweep or a prediction. The model, code and data that it comes from are
called its job. A job is described by "facts": named values or digests, such as the dataset's
length. The names and digests of facts are stored, as in `job.json`, so changing how a fact is
computed would make existing results look as if their model, code or data had changed.
"""
