"""What `crossent score` computes: the cross-entropy of a table of predictions.

`run.py` takes the input through three stages:

1. `crossent.evaluate.tables` opens each file or array as a `Table`.
2. `decide/` works out what the columns mean, and records that as a `Reading`. Where the table
   could be read in more than one way, it raises a `QuestionError` in place of a guess.
3. `scoring/` streams the rows once and adds them up into a `Score`, which `report.py` defines.

`request.py` holds the user's options, and `other_models.py` reads the models of `against`.
"""
