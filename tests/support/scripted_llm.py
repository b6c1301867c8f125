#!/usr/bin/env python3
"""A stand-in for an OpenAI-compatible server, whose replies follow from the prompt alone.

It is an image's `run`, and tests also serve it themselves. Its tokens are a text's bytes.
"""

import json
import os
import re
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chat(request):
    """Obey "say: TEXT", "bash: COMMAND" or "python: CODE", and then repeat the tool's output."""
    last = request["messages"][-1]
    text = last["content"]
    if last["role"] == "tool":
        return {"content": text}
    if os.environ.get("JUDGE") or request["model"] == "judge":
        return {"content": "No idea." if "mumble" in text else f"GRADE: {'IC'['good' in text]}"}
    verb, rest = re.findall(r"(say|bash|python): (.*)", text)[-1]
    if verb == "say":
        return {"content": rest}
    arguments = json.dumps({"command" if verb == "bash" else "code": rest})
    call = {"id": "1", "type": "function", "function": {"name": verb, "arguments": arguments}}
    return {"content": None, "tool_calls": [call]}


def completion(prompt):
    """Each token's log-probability depends on all the text up to it."""
    values = [-(zlib.crc32(bytes(prompt[: end + 1])) % 97) / 10 for end in range(len(prompt) + 1)]
    logprobs = {"token_logprobs": values, "top_logprobs": [{"x": 0.0} for _ in values]}
    return {"text": "", "logprobs": logprobs}


def reply(path, request):
    if path == "/tokenize":
        return {"tokens": list(request["prompt"].encode())}
    if path == "/v1/completions":
        choices = [completion(prompt) for prompt in request["prompt"]]
    elif path == "/v1/chat/completions":
        choices = [{"message": {"role": "assistant", **chat(request)}, "finish_reason": "stop"}]
    else:
        return {"eos_token": "\0"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    choices = [{"index": index, **choice} for index, choice in enumerate(choices)]
    return {"id": "1", "created": 0, "model": request["model"], "choices": choices, "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps(reply(self.path, json.loads(sent or "{}"))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["HELDOUT_PORT"])), Handler).serve_forever()
