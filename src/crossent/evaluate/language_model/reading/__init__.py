"""The input as a stream of records: from files and folders, or from Python."""
