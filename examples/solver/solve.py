"""Stands in for a command-line solver: it reads case.json, and writes result.json. Heat spreads along a rod."""

import json
from pathlib import Path

case = json.loads(Path("case.json").read_text())
rod = case["temperatures"]
for _ in range(20):
    padded = [case["heater"], *rod, 0.0]
    rod = [here + 0.2 * (left + right - 2 * here) for left, here, right in zip(padded, padded[1:], padded[2:])]
Path("result.json").write_text(json.dumps({"temperatures": rod}))
