"""Runs one `module.function` of this package, and prints its results as JSON."""

import importlib
import json
import sys

module, function = sys.argv[1].split(".")
print(json.dumps(list(getattr(importlib.import_module(f"benchmarks.each_feature.{module}"), function)())))
