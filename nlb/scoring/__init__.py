"""The benchmark's metrics, and the scoring of a submission against a target."""
