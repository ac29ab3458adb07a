"""Works out what a table's columns mean, or asks the user.

The result is a `Reading`. It comes from the options, the columns' names and the table's first
rows. The steps are, in order:

1. `long_tables.py` reshapes a table that has a row for each id and class.
2. `labels.py` finds the true classes.
3. `reading.py` builds the `Reading` from three decisions: which row of a second file belongs to
   each row (`pairing.py`), which column scores which class (`matching.py`, and `single_column.py`
   if there is only one), and whether the scores are probabilities or logits (`kinds.py`).
4. `ambiguity.py` looks in the rest of the table for signs that this reading is the wrong one.

With `multi_label`, `multi_label.py` takes the place of `labels.py` and `matching.py`.

A wrong guess would give a plausible but wrong loss. So a step that finds several answers, or none,
raises a `QuestionError` that lists the options for each answer. The user runs the command again
with one of them. The step that makes that decision follows the option, and the check that doubted
it is skipped.
"""
