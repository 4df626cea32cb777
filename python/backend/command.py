"""The `zerod` that pip installs. It starts the real one, and does not import PyTorch."""

import importlib.util
import os
import ssl
import sys

package = importlib.util.find_spec("zerod")
assert package and package.origin
program = os.path.join(os.path.dirname(package.origin), "bin", "zerod")
os.environ.setdefault("ZEROD_PYTHON", sys.executable)
# The package's libcurl would look for certificates where it was built.
certificates = ssl.get_default_verify_paths().cafile
if certificates and not os.environ.keys() & {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}:
    os.environ.setdefault("SSL_CERT_FILE", certificates)
os.execv(program, [program, *sys.argv[1:]])
