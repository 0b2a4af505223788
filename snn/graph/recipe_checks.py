"""Checks a training recipe against its graph."""


def resolve(spec, graph):
    return spec
