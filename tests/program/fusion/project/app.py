"""Stands in for main.cu on a GPU where each launch, memset and synchronize takes 100 µs, as kopt's library reports."""

import json
import os
import re
from pathlib import Path

code = Path("main.built").read_text()
launched = [f"_Z{len(name)}{name}v" for name in re.findall(r"(\w+)<<<", code)]
events = [{"time": {"symbol": symbol, "launches": 1, "nanoseconds": 100_000}} for symbol in launched]
events += [{"wait": {"symbol": launched[-1], "nanoseconds": 100_000 * code.count("Synchronize")}}]
events += [{"outside": {"kind": "memsets", "count": 1, "nanoseconds": 100_000, "bytes": 4}}] * code.count("Memset")
if folder := os.environ.get("KOPT_CAPTURE_FOLDER"):
    Path(folder, "1.jsonl").write_text("".join(json.dumps(each) + "\n" for each in events))
