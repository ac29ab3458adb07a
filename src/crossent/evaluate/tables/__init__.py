"""Opens files, arrays and data frames as a `Table`, whatever their format.

`score`, `entropy --column` and `lm` all read through here. `files.py` tells the format from the
content, and hands over to its reader:

- `delimited.py` for CSV, and `json_files.py` and `json_lines.py` for JSON. Both parse `chunks.py`'s
  pieces of the file on several threads.
- `formats.py` for Parquet, Feather, workbooks and saved arrays, and `arrays.py` for objects.
- `grid.py` and `headers.py` find the header among rows of text.
- `stacking.py` joins several files, and `pivoting.py` reshapes a long table.

A reader only has to give batches of Arrow arrays. `table.py` builds on those, with `cells.py` to
convert the cells and `names.py` to compare and classify the names of columns and classes.
"""
