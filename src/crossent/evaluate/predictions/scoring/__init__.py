"""One pass over the rows of a reading, which gives every figure of the report."""
