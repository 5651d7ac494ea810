"""Measures streamkm, and rewrites the tables and plots of docs/quality.md."""

import argparse
import re
from pathlib import Path

import numpy as np

from benchmarks.quality import (
    auto_k,
    datasets,
    drift,
    incidents,
    memory,
    motion,
    outliers,
    peers,
    plots,
    public,
)

DOCS = Path(__file__).parents[2] / "docs"


def publish_table(name, table):
    """Print a table, and put it under the page's comment of that name."""
    header, *rows = table
    lines = [f"| {' | '.join(map(str, row))} |\n" for row in [header, *rows]]
    lines.insert(1, "|---" * len(header) + "|\n")
    print(name, "".join(lines), sep="\n", flush=True)
    page, marker = DOCS / "quality.md", f"<!-- table: {name} -->\n"
    text, match_count = re.subn(
        rf"{re.escape(marker)}(\|.*\n)*", lambda _: marker + "".join(lines), page.read_text("utf-8")
    )
    if not match_count:
        raise SystemExit(f"{page} has no line {marker.strip()}. Put it where the table belongs.")
    page.write_text(text, "utf-8")


def build_comparison(tools, files, best):
    """Yield a table row for each file and one for the mean, with the best of each row in bold."""
    yield ["File", *tools]
    lines = {file: [results[file] for results in tools.values()] for file in files}
    for file, values in (lines | {"Mean": np.mean(list(lines.values()), 0)}).items():
        rounded = [round(value, 3) for value in values]
        yield [file, *(f"**{v:.3f}**" if v == best(rounded) else f"{v:.3f}" for v in rounded)]


def measure_with_peers(measure, data_directory, run_streamkm):
    """Apply `measure` to the function `run_streamkm`, and add the stored results of the peers."""
    stored = peers.load_results()
    peer_names = [name for name in stored if peers.PEERS[name].measure is measure]
    return {"streamkm": measure(data_directory, run_streamkm)} | {
        name: stored[name]["results"] for name in peer_names
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="holds the public files that the page lists"
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=peers.PEERS,
        metavar="NAME",
        help=f"first measure these again, or all without a name: {', '.join(peers.PEERS)}",
    )
    options = parser.parse_args()
    data_directory = options.data_directory
    if not any(data_directory.glob("clu_*.csv.gz")):
        parser.error(
            f"{data_directory} holds no clu_*.csv.gz. docs/quality.md says which files it needs."
        )
    for name in peers.PEERS if options.peers == [] else options.peers or []:
        print(f"Measuring {name}", flush=True)
        peers.measure_peer(data_directory, name)

    ratios = measure_with_peers(datasets.measure_inertia_ratios, data_directory, public.fit_centers)
    for order in datasets.ORDERS:
        tools = {name: results[order] for name, results in ratios.items()}
        publish_table(order, build_comparison(tools, datasets.BEST_KNOWN, min))
    auc_results = measure_with_peers(datasets.measure_aucs, data_directory, public.score_rows)
    publish_table("auc", build_comparison(auc_results, datasets.ANOMALIES, max))
    publish_table("peers", peers.list_settings())
    publish_table("customers", public.measure_customers(data_directory))
    publish_table("insects", public.measure_insects(data_directory))
    publish_table("auto-k", auto_k.measure_final_k(data_directory))
    publish_table("flags", outliers.measure_flags())
    publish_table("adoption", outliers.measure_adoption())
    publish_table("tracking", motion.measure_tracking(data_directory))
    publish_table("stationary", drift.measure_stationary())
    publish_table("delays", drift.measure_delays())
    publish_table("cycles", drift.measure_cycles())
    publish_table("nab", incidents.measure_nab(data_directory))
    publish_table("services", incidents.measure_services(data_directory))
    publish_table("memory", memory.measure_memory())
    plots.plot_inertia(ratios, DOCS / "img/quality-inertia.png")
    plots.plot_adoption(DOCS / "img/quality-adoption.png")


if __name__ == "__main__":
    main()
