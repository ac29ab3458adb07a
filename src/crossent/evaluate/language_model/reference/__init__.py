"""A saved reference: a model's last hidden states on some documents, and its head.

docs/references.md describes the folder.
"""
