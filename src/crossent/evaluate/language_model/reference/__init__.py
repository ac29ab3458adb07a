"""A saved reference, which is a model's last hidden states on some documents, with its head.

Together they give the model's exact logits, in far less space than the logits would take.
`saving.py` writes the folder, `folder.py` reads it, `format.py` defines its files, and `head.py`
takes the head out of a model. docs/references.md describes the format.
"""
