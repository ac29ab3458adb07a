"""Options, checks and formulas, written once for every back end."""
