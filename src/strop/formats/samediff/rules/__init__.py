"""What each operator means. Most follow TensorFlow's, so they are built from the rules that read TFLite's."""

from strop.formats.samediff.rules import arithmetic, layers, shapes  # noqa: F401 (they fill the table)
from strop.formats.samediff.rules.table import RULES, Call

__all__ = ["RULES", "Call"]
