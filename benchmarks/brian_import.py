"""Brian2 for tests and benchmarks: `from benchmarks.brian_import import brian2`.

Brian2 2.9, the last release for Python 3.11, names `numpy.ndarray.ptp` once while it loads, and NumPy 2.4 has removed
that method. The one module is read with `numpy.ptp` in its place. Nothing on disk changes, and no simulation uses it.
"""

import sys
import warnings
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder, SourceFileLoader


class _Loader(SourceFileLoader):
    def get_code(self, fullname):
        source = self.get_source(fullname).replace("np.ndarray.ptp", "np.ptp")
        return compile(source, self.path, "exec", dont_inherit=True)


class _Finder(MetaPathFinder):
    def find_spec(self, fullname, path, target=None):
        if fullname != "brian2.units.fundamentalunits":
            return None
        spec = PathFinder.find_spec(fullname, path)
        spec.loader = _Loader(fullname, spec.origin)
        return spec


_finder = _Finder()
sys.meta_path.insert(0, _finder)
try:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of its calls to pyparsing
        brian2 = import_module("brian2")
finally:
    sys.meta_path.remove(_finder)
