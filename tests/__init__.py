"""Sets the environment before anything can load Ray."""

import json
import os
from pathlib import Path

ROOT = Path(__file__).parent.parent
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")

if "PROXIES_BEFORE_TESTS" not in os.environ:  # Otherwise this is a process that a test started.
    os.environ["PROXIES_BEFORE_TESTS"] = json.dumps({name: os.environ.get(name, "") for name in _PROXIES})
    for _name in ("REMOTE_SIM_TOKEN", "RAY_ADDRESS", "KUBERNETES_SERVICE_HOST"):
        os.environ.pop(_name, None)
# For installs, which need the network as it was.
ONLINE = {**os.environ, **json.loads(os.environ["PROXIES_BEFORE_TESTS"]), "PYTHONPATH": ""}

# Keeps Ray on loopback, and sends its cloud metadata requests to a closed local port.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    http_proxy="http://127.0.0.1:9",
    https_proxy="http://127.0.0.1:9",
    no_proxy="localhost,127.0.0.1",
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
    PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "examples")]),
)
