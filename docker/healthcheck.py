"""Exits with 0 if this container's server is ready. It reads the server's own variables."""

import http.client
import os
import ssl
import sys

port = int(os.environ["RECORDFEED_PORT"])
connection = http.client.HTTPConnection("127.0.0.1", port)
if os.environ.get("RECORDFEED_TLS_CERT"):
    # The certificate names the service, not loopback, and nothing secret is sent.
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context)
connection.request("GET", "/readyz")
sys.exit(connection.getresponse().status != 200)
