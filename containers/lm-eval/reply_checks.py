"""A loopback server between lm-eval and the relay, which checks each reply and keeps its answer.

lm-eval adds up a slice of a reply's log-probabilities without counting them. A short list then
gives a choice a higher likelihood, and an empty one gives it the highest of all.
"""

import http.client
import json
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TextIO
from urllib.parse import urlsplit

from heldout_results import Failed

_ROUNDING = 1e-3  # a server's arithmetic may put a certain token just above 0
_NO_ECHO = (
    "the server gave no log-probabilities for the prompt, so it ignores `echo` or `logprobs`. "
    "A log-likelihood task needs a server that returns them, such as llama-cpp-python's."
)
_TOKENS = "\nIf the server wants prompts as text, set MODEL_ARGS to tokenized_requests=False."
_OUR_HEADERS = ("host", "connection", "accept-encoding", "content-length")


class Checker:
    """Passes calls on to the relay until one fails. `fault` then says why."""

    def __init__(self, relay: str, answers: TextIO, encode: Callable[[str], list[int]] | None):
        self.fault: str | None = None
        self._relay, self._answers, self._encode = urlsplit(relay).netloc, answers, encode
        self._lock = threading.Lock()

    def call(
        self, method: str, path: str, body: bytes, headers: dict[str, str]
    ) -> tuple[int, bytes]:
        # lm-eval asks the server's tokenizer again after a failure, whatever it is told.
        if self.fault is None:
            try:
                reply = self._forward(method, path, body, headers)
                if path.endswith("/completions"):
                    reply = self._checked(json.loads(body), json.loads(reply))
                return 200, reply
            except Failed as error:
                self.fault = self.fault or str(error)
            except Exception as error:  # a reply may have any shape
                self.fault = self.fault or f"{method} {path} got no usable reply: {error!r:.300}"
        return 502, json.dumps({"error": self.fault}).encode()

    def _forward(self, method: str, path: str, body: bytes, headers: dict[str, str]) -> bytes:
        with closing(http.client.HTTPConnection(self._relay)) as link:
            link.request(method, path, body or None, {"Content-Type": "application/json"} | headers)
            reply = link.getresponse()
            data = reply.read()
        if reply.status != 200:
            said = data[:500].decode(errors="replace")
            hint = _TOKENS if re.search(rb'"prompt": \[+[0-9]', body) else ""
            raise Failed(f"{method} {path} got the status {reply.status}: {said}{hint}")
        return data

    def _checked(self, request: dict[str, Any], reply: dict[str, Any]) -> bytes:
        prompts = _prompts(request)
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        if [choice["index"] for choice in choices] != list(range(len(prompts))):
            raise Failed(f"a reply to {len(prompts)} prompts does not hold one answer for each.")
        for prompt, choice in zip(prompts, choices, strict=True):
            if request.get("echo"):
                usage = (reply.get("usage") or {}) if len(prompts) == 1 else {}
                choice["logprobs"] = aligned(choice.get("logprobs"), self._length(prompt), usage)
                answer = {"logprob": sum(choice["logprobs"]["token_logprobs"][1:-1])}
            else:
                text = choice["message"]["content"] if "messages" in request else choice["text"]
                answer = {"answer": text}
            with self._lock:
                print(json.dumps({"prompt": prompt, **answer}), file=self._answers, flush=True)
        return json.dumps(reply).encode()

    def _length(self, prompt: str | list[int]) -> int:
        if not isinstance(prompt, str):
            return len(prompt)
        if self._encode:
            return len(self._encode(prompt))
        asked = json.dumps({"prompt": prompt, "add_special_tokens": False}).encode()
        return len(json.loads(self._forward("POST", "/tokenize", asked, {}))["tokens"])


def _prompts(request: dict[str, Any]) -> list[Any]:
    if "messages" in request:
        return [request["messages"]]
    prompt = request["prompt"]
    return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else list(prompt)


def aligned(logprobs: Any, length: int, usage: dict[str, Any]) -> dict[str, list[Any]]:
    """Return an entry for each of the prompt's `length` tokens, and one more that lm-eval drops.

    Raises Failed unless the reply holds exactly the prompt's tokens and those that it generated.
    """
    if not isinstance(logprobs, dict) or not logprobs.get("token_logprobs"):
        raise Failed(_NO_ECHO)
    values, best = logprobs["token_logprobs"], logprobs.get("top_logprobs") or []
    if len(values) == 1:
        raise Failed(_NO_ECHO)
    # llama-cpp-python leaves out an end-of-text token, and finishes a character of several tokens.
    # Its entries fit the prompt only if it put a start token first, which it counts but omits.
    generated = usage.get("completion_tokens", 1) if usage.get("prompt_tokens") == length + 1 else 1
    if generated < 0 or len(values) != length + generated or len(best) != len(values):
        raise Failed(
            f"a prompt of {length} tokens got {len(values)} log-probabilities and {len(best)} "
            f"lists of likeliest tokens, not {length + generated}. Check that TOKENIZER is the "
            "model's own. llama-cpp-python needs tokenizer.ggml.add_bos_token set to true."
        )
    for value, likeliest in zip(values[1:length], best[1:length], strict=True):
        if not (likeliest and all(map(_is_logprob, [value, *likeliest.values()]))):
            raise Failed("a token of the prompt has no finite log-probability of at most 0.")
    return {
        "token_logprobs": [*values[:length], None],
        "top_logprobs": [*best[:length], None],
    }


def _is_logprob(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and value <= _ROUNDING


@contextmanager
def serving(checker: Checker) -> Iterator[str]:
    """Serve `checker` on loopback, and yield its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {n: v for n, v in self.headers.items() if n.lower() not in _OUR_HEADERS}
            status, reply = checker.call(self.command, self.path, body, headers)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024  # lm-eval's `num_concurrent` calls connect at once

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
