"""Other trainers' command lines and config files, as recipes."""

from trainer.importers.configs import import_config, import_files
from trainer.importers.draft import Translation
from trainer.importers.scripts import translate

__all__ = ["Translation", "import_config", "import_files", "translate"]
