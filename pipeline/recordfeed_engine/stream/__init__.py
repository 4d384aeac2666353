"""Runs the stages together for one response, or for many that share them."""
