"""Runs the `case_*` functions of a program in one process, as starting PyTorch costs more than any of them."""

import os
import traceback


def run(namespace):
    only = os.environ.get("ONLY_CASES")
    for name, case in list(namespace.items()):
        if not name.startswith("case_") or (only and name[5:] not in only.split(",")):
            continue
        try:
            case()
            result = "passed"
        except Exception as error:
            traceback.print_exc()
            result = f"{type(error).__name__}: {error}".splitlines()[0]
        print(f"CASE {name[5:]}: {result}\n", end="", flush=True)
