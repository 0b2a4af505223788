"""Tests and times everything on a real GPU, in short parts, and turns their results into the manual's tables."""
