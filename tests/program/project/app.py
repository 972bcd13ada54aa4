"""Stands in for a built CUDA program. It reports what the comments in its kernels say, as kopt's library would."""

import json
import os
import re
import sys
import time
from pathlib import Path

code = Path("app.built").read_text()
if "hangs" in code:
    Path(os.environ["HANGING"]).touch()
    time.sleep(600)
times = {f"_Z{len(name)}{name}PKfPfi": int(us) for name, us in re.findall(r"void (\w+)\([^}]*?takes (\d+)", code)}
if folder := os.environ.get("KOPT_CAPTURE_FOLDER"):
    spent = ({"symbol": name, "launches": 2, "nanoseconds": 1000 * us} for name, us in (times | {"gemm": 95}).items())
    events = [*({"time": each} for each in spent), {"code": {"digest": 0 if "--stale" in sys.argv else len(code)}}]
    events.append({"outside": {"kind": "copies to the GPU", "count": 3, "nanoseconds": 40_000, "bytes": 2_000_000}})
    Path(folder, "1.jsonl").write_text("".join(json.dumps(each) + "\n" for each in events))
if "--log" in sys.argv:
    Path(sys.argv[-1]).write_text("patched" if "if (i >= n) return" in code else "original")
print(f"Kernel time: {sum(times.values())} us, in {Path.cwd()}")
print("FAIL" if "misbehaves" in code else "PASS")
Path("result.txt").write_text("0.5\n")
sys.exit("--strict" in sys.argv and "misbehaves" in code)
