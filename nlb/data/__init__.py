"""The datasets, their trials and rates as arrays, and the HDF5 files that hold them."""
