"""Import and export through the Neuromorphic Intermediate Representation (NIR)."""

from importlib.util import find_spec

if find_spec("nir") is None:
    raise ModuleNotFoundError("snn.nir needs the nir package: pip install 'snnfuse[nir]'", name="nir")

from snn.nir.exporter import to_nir
from snn.nir.importer import from_nir

__all__ = ["from_nir", "to_nir"]
