"""The CPU back end: the formulas as vector code, compiled by LLVM."""
