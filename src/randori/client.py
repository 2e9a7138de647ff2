"""A client for `randori serve`. It needs only the standard library, so this file can be copied.

    with Client("http://127.0.0.1:8000") as client:
        episode = client.start()
        action = episode.act(observation)
        episode.end(last_observation, reward=1.0)

Every call within an episode is numbered, so one that is sent again counts only once.
"""

from __future__ import annotations

import http.client
import json
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

__all__ = ["Client", "Episode", "EpisodeLostError", "ServerError"]

_RETRIED_STATUSES = 408, 429, 502, 503, 504
_FIRST_WAIT, _MAX_WAIT = 0.02, 1.0


class ServerError(Exception):
    """A call was refused, with this `status` and `field`. With no status, no reply ever came."""

    def __init__(self, message: str, status: int | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


class EpisodeLostError(ServerError):
    """The episode has expired, or the server has been restarted. Begin another."""


class Client:
    """One connection, for one thread at a time. The `token` is by default RANDORI_TOKEN.

    It waits `timeout` seconds for each reply. A call that fails on the way, or finds the server
    busy, is sent again for up to `patience` seconds.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        token: str | None = None,
        timeout: float = 10,
        patience: float = 60,
    ) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        connection_types = {
            "http": http.client.HTTPConnection,
            "https": http.client.HTTPSConnection,
        }
        if parts.scheme not in connection_types or not parts.hostname:
            raise ValueError(f"Give a URL such as http://127.0.0.1:8000, not {url!r}.")
        self._url = url
        self._prefix = parts.path.rstrip("/")
        self._patience = patience
        self._connection = connection_types[parts.scheme](
            parts.hostname, parts.port, timeout=timeout
        )
        self._headers = {"Content-Type": b"application/json"}
        token = (os.environ.get("RANDORI_TOKEN", "") if token is None else token).strip()
        if token:
            self._headers["Authorization"] = b"Bearer " + os.fsencode(token)

    def health(self) -> dict[str, Any]:
        """The server's status and counters."""
        return self._request("/v1/health", None)

    def start(
        self,
        *,
        train: bool | None = None,
        seat: int | None = None,
        greedy: bool | None = None,
        **options: float,
    ) -> Episode:
        """Begin an episode. If the reply is lost, an empty one is left to expire.

        `options` are the player's: `strength`, `temperature` and `simulations`.
        """
        body = {"train": train, "seat": seat, "greedy": greedy, **options}
        return Episode(self, self._request("/v1/episodes", _without_nones(body))["episode"])

    def move(self, moves: Iterable[int | str], **options: Any) -> dict[str, Any]:
        """The player's `action`, `probabilities` and `value` after `moves` from the start."""
        return dict(self._request("/v1/move", {"moves": list(moves), **options}))

    def batch(self, calls: Iterable[tuple[Episode | None, str, Mapping[str, Any]]]) -> list[Any]:
        """Make many calls in one request, each as (episode, "act", {"observation": ...}) or the
        like, or as (None, "start", {}).

        Each result is what its own method would return, or else the `ServerError` that it would
        raise.
        """
        entries = [
            {
                "call": kind,
                **(_without_nones(body) if each is None else each._numbered(body, named=True)),
            }
            for each, kind, body in calls
        ]
        results: list[Any] = [None] * len(entries)
        pending = list(range(len(entries)))
        backoff = _Backoff(self._patience)
        while pending:
            replies = self._request("/v1/batch", {"calls": [entries[i] for i in pending]})[
                "replies"
            ]
            for i, reply in zip(pending, replies):  # noqa: B905
                if "status" in reply:
                    results[i] = _error(reply["status"], reply)
                elif "episode" in reply:
                    results[i] = Episode(self, reply["episode"])
                else:
                    results[i] = reply.get("action")
            pending = [i for i in pending if getattr(results[i], "field", None) == "queued_steps"]
            if pending and not backoff():
                break
        return results

    def close(self) -> None:
        """Drop the connection. Another call opens a new one."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, path: str, body: Mapping[str, Any] | None) -> dict[str, Any]:
        content = None if body is None else json.dumps(body, default=_to_json).encode()
        method = "GET" if body is None else "POST"
        backoff = _Backoff(self._patience)
        while True:
            try:
                self._connection.request(method, self._prefix + path, content, self._headers)
                response = self._connection.getresponse()
                reply = _parse_reply(response.read())
            except (OSError, http.client.HTTPException) as cause:
                self.close()
                error = ServerError(f"No reply from {self._url}: {cause}. Is the server running?")
            except BaseException:  # Half a request must not be taken for the start of the next.
                self.close()
                raise
            else:
                if response.status == 200 and reply is not None:
                    return reply
                error = _error(response.status, reply or {})
                if response.status not in _RETRIED_STATUSES:
                    raise error
            if not backoff():
                raise error


class Episode:
    """An open episode, from `Client.start`.

    A `reward` belongs to the previous action. Arrays may be NumPy's. After a `ServerError` with no
    status, the call may have been taken. Leave the episode.
    """

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self._client = client
        self._calls = 0

    def act(self, observation: Any, reward: float | None = None, mask: Any = None) -> Any:
        """The action to take, as numbers, lists and dicts."""
        return self._call("act", observation=observation, reward=reward, mask=mask)["action"]

    def log(
        self, observation: Any, action: Any, reward: float | None = None, mask: Any = None
    ) -> None:
        """Report an `action` of your own."""
        self._call("log", observation=observation, action=action, reward=reward, mask=mask)

    def reward(self, reward: float) -> None:
        """Add to the reward of the previous action."""
        self._call("reward", reward=reward)

    def end(self, observation: Any, reward: float | None = None, truncated: bool = False) -> None:
        """Close it. Say if it was `truncated`: cut short, and not over by its own rules."""
        self._call("end", observation=observation, reward=reward, truncated=bool(truncated))

    def _call(self, kind: str, **body: Any) -> dict[str, Any]:
        path = f"/v1/episodes/{quote(self.name, safe='')}/{kind}"
        return self._client._request(path, self._numbered(body))

    def _numbered(self, body: Mapping[str, Any], named: bool = False) -> dict[str, Any]:
        self._calls += 1
        return {
            **_without_nones(body),
            "step": self._calls,
            **({"episode": self.name} if named else {}),
        }


class _Backoff:
    """Exponential backoff. Each call sleeps for longer, and says whether to try again."""

    def __init__(self, patience: float) -> None:
        self._deadline = time.monotonic() + patience
        self._wait = _FIRST_WAIT

    def __call__(self) -> bool:
        if time.monotonic() + self._wait > self._deadline:
            return False
        time.sleep(self._wait)
        self._wait = min(2 * self._wait, _MAX_WAIT)
        return True


def _without_nones(body: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}


def _to_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} cannot be sent. Use numbers, lists and dicts.")
    return value.tolist()


def _parse_reply(content: bytes) -> dict[str, Any] | None:
    try:
        reply = json.loads(content)
    except ValueError:
        return None
    return reply if isinstance(reply, dict) else None


def _error(status: int, reply: Mapping[str, Any]) -> ServerError:
    lost = status in (404, 410) and reply.get("field") == "episode"
    message = f"{reply.get('detail', 'The reply is not from Randori.')} (HTTP {status})"
    return (EpisodeLostError if lost else ServerError)(message, status, reply.get("field"))
