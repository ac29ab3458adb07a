"""From columns, options and a sample of rows to one reading, or to a question."""
