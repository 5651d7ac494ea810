"""Runs the speed benchmarks and prints their tables. See docs/speed.md."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.brokers import APACHE_KAFKA_VARIABLE

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "speed.md"
SECTIONS = {
    "library": "library.main",
    "kafka": "kafka.main",
    "entities": "entities.main",
    "files": "files.main",
    "group": "group.main",
    "http": "commands.benchmark_api",
    "start-up": "commands.benchmark_startup",
    "analyst": "commands.benchmark_analysis",
    "soak": "soak.main",
    "gpu": "gpu.main",
}
DEFAULT_SECTIONS = [name for name in SECTIONS if name not in ("soak", "gpu")]


def run_section(section):
    """Run `section` in a new process, isolated from the others, and return its output."""
    module, function = SECTIONS[section].split(".")
    command = [sys.executable, "-uc", f"from benchmarks.{module} import {function}; {function}()"]
    lines = []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(f"The section {section} failed.")
    return "".join(lines).strip()


def write_tables(section, tables):
    opening, closing = f"<!-- {section} -->\n", f"<!-- /{section} -->"
    before, after = re.split(f"{opening}.*{closing}", PAGE.read_text(), flags=re.DOTALL)
    PAGE.write_text(f"{before}{opening}\n{tables}\n\n{closing}{after}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"{', '.join(SECTIONS)}; default: all but soak and gpu"
    )
    parser.add_argument("--write", action="store_true", help="also put the tables in that page")
    parser.add_argument(
        "--apache-kafka",
        action="store_true",
        help="use Apache Kafka instead of the embedded broker; run `make build/kafka` first",
    )
    options = parser.parse_args()
    if options.apache_kafka:
        os.environ[APACHE_KAFKA_VARIABLE] = "1"
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"There is no section {unknown.pop()}. Choose from {', '.join(SECTIONS)}.")
    for section in options.sections or DEFAULT_SECTIONS:
        print(f"\n## {section}\n", flush=True)
        tables = run_section(section)
        if options.write:
            write_tables(section, tables)


if __name__ == "__main__":
    main()
