"""What `crossent lm` computes: a language model's score on texts, completions, chats and choices.

A run is one stream, and no stage holds more than a buffer of records:

1. `reading/` gives a `Record` for each document, whose kinds `documents.py` defines.
2. `tokenizing.py` makes it a `TokenizedDocument`, which says which tokens are scored, and in which
   windows. `texts.py`, `completions.py` and `chats.py` have the rules for each kind.
3. `rows.py` turns the windows into model inputs, `batcher.py` groups those, and `batches.py` makes
   the tensors.
4. A `Runtime` from `runtimes/` gives the logits, and `heads.py` reduces them to figures per token.
5. `surprisal.py` puts those together as a `ScoredDocument`.
6. `summaries.py` takes what the totals need from it, `totals.py` adds that up into the `TextScore`
   of `report.py`, and `output.py` writes a line from which a stopped run can resume.

`scorer.py` does steps 2 to 5 for one buffer. `corpus.py` drives a whole run, through the buffers of
`stream.py` and the processes of `ranks.py`. The public functions are in `run.py`. `reference/`
saves a model's hidden states, so that they can later stand in for it.

PyTorch is imported only with `scorer.py`, so that a mistake in the options is reported at once.
"""
