"""Imported before Ray, which reads these as it loads."""

import logging
import os
import warnings

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
if not os.environ.get("RAY_ADDRESS"):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray on loopback.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# RLlib builds example envs as it loads, and Gymnasium warns about them.
warnings.filterwarnings("ignore", category=UserWarning, module="gymnasium")
# Its default modules call its own deprecated code.
logging.getLogger("ray._common.deprecation").setLevel(logging.ERROR)
