"""The YAML configuration: its sections, and the loader that validates it."""

from streamkm.config.load import load_config
from streamkm.config.root import Config

__all__ = ["Config", "load_config"]
