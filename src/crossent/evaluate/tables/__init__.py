"""Files and arrays as tables of Arrow batches, with one library call a format."""
