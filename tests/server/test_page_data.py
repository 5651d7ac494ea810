import sys

from streamkm.server.page import get_plotly_path
from streamkm.server.page_data import build_page_data
from streamkm.storage.timeline import Timeline


def test_server_does_not_import_plotly(profile):
    build_page_data(profile, Timeline(), [])
    assert get_plotly_path().is_file()
    assert "plotly" not in sys.modules
