"""Adds up Meson's test logs into one closing line, and fails if anything did or was left out."""

import argparse
import json
import sys
from pathlib import Path


def read_log(log: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def skips_inside(test: dict[str, str]) -> set[str]:
    """Meson passes an executable that skipped only some of its own tests."""
    return {line for line in test.get("stderr", "").splitlines() if ": skipped: " in line}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--failed", type=Path, required=True, help="a list of stages that failed")
    parser.add_argument(
        "--log",
        action="append",
        default=[],
        nargs=2,
        metavar=("FILE", "TARGET"),
        help="a testlog.json, and a word in the names of tests that must have run",
    )
    options = parser.parse_args()

    passed = skipped = 0
    failures = [f"stage {stage}" for stage in options.failed.read_text().split()]
    inner_skips: set[str] = set()
    for log, target in options.log:
        tests = read_log(Path(log))
        build = Path(log).parents[1].name
        if not any(target in test["name"] for test in tests):
            failures.append(f"no {target} test ran: {log}")
        for test in tests:
            name, result = test["name"], test["result"]
            may_skip = target not in name or "onnx" in name  # the ONNX cases are optional
            if result == "OK":
                passed += 1
                inner_skips |= {f"{build}: {line}" for line in skips_inside(test)}
            elif result == "SKIP" and may_skip:
                skipped += 1
            else:
                failures.append(f"{name}: {result}: {log}")

    for line in sorted(inner_skips):
        print(line)
    for failure in failures:
        print("FAILED", failure)
    print(f"{passed} passed, {len(failures)} failed, {skipped} skipped")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
