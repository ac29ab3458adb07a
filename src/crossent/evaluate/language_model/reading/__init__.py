"""Reads the input as a stream of records, from files and folders or from Python.

`files.py` finds the files, and `formats.py` unpacks each and tells its format. `json_text.py` and
`delimited.py` parse JSON and CSV. `records.py` turns each value into a `Record`, and `checks.py`
looks for mistakes in the first ones before a model is loaded.
"""
