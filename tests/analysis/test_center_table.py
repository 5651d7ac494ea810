import pytest

from streamkm.analysis.center_table import build_center_rows, format_number
from streamkm.analysis.profiles import build_overview
from tests.support.models import fit_model_with_absent_features


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1969.2, "1969"),
        (9999.7, "10,000"),
        (99.97, "100"),
        (0.01234, "0.0123"),
        (-0.0, "0"),
        (3e12, "3e+12"),
    ],
)
def test_format_number(value, expected):
    assert format_number(value) == expected


def test_feature_without_any_value_is_shown_as_missing():
    profile = fit_model_with_absent_features().create_profile()
    overview = build_overview(profile)
    x_row, *absent_rows = build_center_rows(
        profile.schema, overview.overall_center, overview.clusters
    )
    assert sorted(map(round, x_row.values)) == [0, 20]
    assert [
        (row.column, *map(row.format_value, [row.overall, *row.values])) for row in absent_rows
    ] == [(name, "-", "-", "-") for name in ("amount", "flag", "plan")]
