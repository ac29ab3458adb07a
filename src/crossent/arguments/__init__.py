"""Reads a call: its shapes, types and options become a `Recipe`, and bad ones an error."""
