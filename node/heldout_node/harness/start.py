"""The image's entry point: loads this folder as a package, whatever it is called, and runs it."""

import importlib
import importlib.util
import os
import sys

if __name__ == "__main__":
    # The readers of Parquet and workbooks, which a plan brings along if its dataset needs them.
    sys.path += ["/inputs/parquet", "/inputs/xlsx"]
    folder = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.util.spec_from_file_location("harness", os.path.join(folder, "__init__.py"))
    assert spec is not None
    sys.modules["harness"] = importlib.util.module_from_spec(spec)
    importlib.import_module("harness.evaluate").main()
