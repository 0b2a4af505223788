"""Turns a step function into elementwise expressions for its forward and backward updates."""
