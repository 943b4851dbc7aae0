"""The fingerprints that tell whether a stored run, sweep or prediction belongs to this job.

A job is the model, code and data that a result comes from. It is described by "facts": named values
or digests, such as the dataset's length. The names and digests of facts are stored, as in
`job.json`. Changing how one is computed would make existing results look like those of another job.
"""
