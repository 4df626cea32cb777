"""An object store over TLS. tests/store has the rest, against a real one."""

import http.server
import ssl
import threading

import pytest
from commands import ZEROD, call


class NoBucket(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = b"<Error><Code>NoSuchBucket</Code></Error>"
        self.send_response(404)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.send_error(404)


# The command that pip installs sets the second.
@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_the_stores_certificate_is_trusted_through(variable, tmp_path):
    keys = tmp_path / "keys"
    call(ZEROD, "credentials", keys, "--host=127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(keys / "coordinator/cert.pem", keys / "coordinator/key.pem")
    with http.server.HTTPServer(("127.0.0.1", 0), NoBucket) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            variable: keys / "worker/ca.pem",
            "AWS_ENDPOINT_URL": f"https://127.0.0.1:{server.server_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test-access-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
            "HOME": tmp_path,
        }
        done = call(
            ZEROD, "export", "s3://runs/a", "--out", tmp_path / "m", env=variables, status=2
        )
        server.shutdown()
    assert "there is no bucket runs" in done.stderr
