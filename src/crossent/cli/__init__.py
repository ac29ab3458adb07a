"""The `crossent` command."""

from crossent.cli.app import main

__all__ = ["main"]
