"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import http.server
import os
import threading
from contextlib import contextmanager


@contextmanager
def fake_hub(folder):
    """Serves folder/NAME as the model OWNER/NAME. Yields the environment that makes a process use it.

    The owner "gated" refuses every file, and "gated-weights" refuses the weights. "mirror" answers a
    request for a missing file with a bare 404, as some mirrors do.
    """

    class Hub(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(folder / path.split("/")[2] / path.split("/")[-1])

        def send_head(self):
            owner = self.path.split("/")[1]
            if owner == "gated" or (owner == "gated-weights" and self.path.endswith(".safetensors")):
                self.send_response(401)
                self.send_header("X-Error-Code", "GatedRepo")
                self.send_header("X-Error-Message", "Access to this model is restricted. Please log in.")
                return self.end_headers()
            if owner != "mirror" and not os.path.exists(self.translate_path(self.path)):
                self.send_response(404)
                self.send_header("X-Error-Code", "EntryNotFound")
                return self.end_headers()
            return super().send_head()

        def end_headers(self):
            files = sorted((folder / self.path.split("/")[2]).glob("*"))
            commit = hashlib.sha1(b"".join(path.read_bytes() for path in files)).hexdigest()
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1((commit + self.path).encode()).hexdigest())
            super().end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_OFFLINE": "0",
                "NO_PROXY": "127.0.0.1",
            }
        finally:
            server.shutdown()
