"""Shows a real llama-server each request and then answers from the script, so nothing the model writes is ever run."""

import json
import os
import urllib.error
import urllib.request
from collections import namedtuple
from pathlib import Path

from server import Reply, refusal

from . import Failure
from .model import TimedServer, is_warm_up, serialise

Count = namedtuple("Count", "tokens cached text warm_up")
PATIENCE = 3600  # seconds
TEMPLATES = Path(__file__).resolve().parent / "templates"


class Relay(TimedServer):
    """Forwards nothing until `go_cold`."""

    def __init__(self, url):
        super().__init__()
        self.upstream = url.rstrip("/").removesuffix("/v1")
        self.salt = None
        self.counts = []
        self.refused = 0
        try:
            self.pages["/v1/models"] = self.fetch("/v1/models")
            self.window = self.pages["/v1/models"]["data"][0]["meta"]["n_ctx"]
            self.template = self.fetch("/props")["chat_template"]
        except (OSError, ValueError, LookupError) as error:
            self.server_close()
            raise Failure(f"no llama-server answers at {url}: {error!r}") from error

    def fetch(self, path, body=None):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.upstream + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as response:
            return json.load(response)

    def require_template(self, name):
        path = TEMPLATES / name
        if self.template.strip() != path.read_text().strip():
            raise Failure(f"for this row, start llama-server with --chat-template-file {path}")

    def go_cold(self):
        """Open every prompt with new text. Evicting is not enough: llama-server also keeps earlier prompts in RAM."""
        self.salt = f"{os.urandom(4).hex()}\n"
        self.counts = []
        self.refused = 0

    def answer(self, hit):
        try:
            return super().answer(hit)
        except urllib.error.HTTPError as error:
            self.refused += 1
            return Reply([error.read()], error.code, {"Content-Type": "application/json"})
        except OSError as error:
            self.faults.append(f"the server went away: {error}")
            return refusal(400, str(error))

    def count(self, request):
        if not self.salt:
            return super().count(request)
        limit = request["max_output_tokens"] if is_warm_up(request) else 1
        changes = {"instructions": self.salt + request.get("instructions", ""), "max_output_tokens": limit}
        usage = self.fetch("/v1/responses", {**request, **changes, "stream": False})["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        self.counts.append(Count(usage["input_tokens"], cached, serialise(request), is_warm_up(request)))
        return usage["input_tokens"]
