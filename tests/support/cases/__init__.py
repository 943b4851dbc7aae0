"""Bodies of tests whose cases are spread over several tiers, with their models and oracles.

tests/unit calls them with representative cases, and tests/system/exhaustive with the rest.
"""
