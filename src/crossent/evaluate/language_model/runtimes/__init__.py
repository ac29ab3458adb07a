"""Runs a model in whichever library it needs, behind the one interface of `runtime.py`.

`opening.py` chooses among `hugging_face.py` (whose models `loading.py` loads), `gguf.py`,
`onnx.py`, and `saved.py`, which replays a saved reference.
"""
