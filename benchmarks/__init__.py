"""Races between HARL, TVM's own tuners and the vendor libraries."""

import os

os.environ["HARL_CACHE"] = "off"  # No race starts from another's winners.
