"""Settings for every test."""

import os

# The outside judges report usage unless these are set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
