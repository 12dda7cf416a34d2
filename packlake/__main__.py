"""Runs the command line for `python -m packlake`."""

from packlake._cli import run

run()
