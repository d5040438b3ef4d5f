"""Plain requests to an API server. A subclass gives `request`, which knows the way there."""

import contextlib
import json


class Requests:
    def exchange(self, connection, method, path, body, **headers):
        """The status, and the answer as text."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with contextlib.closing(connection):
            headers["Content-Type"] = kind
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def send(self, method, path, body=None):
        status, text = self.request(method, path, body)
        assert status < 300, text
        return json.loads(text)

    def get(self, path):
        status, text = self.request("GET", path)
        assert status in (200, 404), text
        return json.loads(text) if status == 200 else None
