"""Carries out a plan: the backward passes, and the rules for each use of a parameter."""
