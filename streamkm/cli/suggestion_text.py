"""Prints the result of `suggest-k` as a table, with bars for inertia and silhouette."""

from rich.console import Console
from rich.table import Column

from streamkm.analysis.center_table import format_number
from streamkm.cli.segments_text import make_table
from streamkm.model.k_selection import Suggestion

_BAR_WIDTH = 9  # characters, so that the table fits 80 columns
_MAX_DISPLAYED_ELBOW = 999  # limits the column's width
_HEADINGS = (
    "k",
    "Inertia",
    "",
    "Elbow",
    "Silh.",
    "",
    "Calinski\nHarabasz",
    "Davies\nBouldin",
    "Groups",
)


def print_suggestion(suggestion: Suggestion) -> None:
    """Print the validity indices of each candidate k, and the recommendation."""
    console = Console(markup=False, highlight=False)
    full_block, half_block = ("#", "") if console.options.ascii_only else ("█", "▌")
    max_inertia = max(candidate.inertia for candidate in suggestion.candidates)
    max_silhouette = max(candidate.silhouette for candidate in suggestion.candidates)

    def format_bar(value: float, max_value: float) -> str:
        half_count = round(2 * _BAR_WIDTH * value / max_value) if value > 0 else 0
        return full_block * (half_count // 2) + half_block * (half_count % 2)

    table = make_table(*(Column(text, justify="right" if text else "left") for text in _HEADINGS))
    for candidate in suggestion.candidates:
        is_recommended = candidate.k == suggestion.k
        table.add_row(
            f"> {candidate.k}" if is_recommended else str(candidate.k),
            format_number(candidate.inertia),
            format_bar(candidate.inertia, max_inertia),
            f"{min(candidate.elbow, _MAX_DISPLAYED_ELBOW):.1f}",
            f"{candidate.silhouette:.3f}",
            format_bar(candidate.silhouette, max_silhouette),
            format_number(candidate.calinski_harabasz),
            f"{candidate.davies_bouldin:.3f}",
            str(candidate.group_count),
            style="bold green" if is_recommended else "",
        )
    outlier_count = suggestion.outlier_count
    exclusion = f", excluding {outlier_count:,} outliers" if outlier_count else ""
    console.print(f"Measured on {suggestion.event_count:,} points{exclusion}.\n")
    console.print(table)
    console.print(
        "\nHigher is better for elbow, silhouette and Calinski-Harabasz, and lower for "
        "Davies-Bouldin. Groups equals k when gaps separate all the clusters.\n",
        style="dim",
    )
    console.print(f"Recommended: k = {suggestion.k}", style="bold")
    console.print(suggestion.advice)
