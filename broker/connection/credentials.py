"""The login to Redis: a fixed password, a password file or a redis-py credential provider."""

import asyncio
import random
import re
import time
from concurrent.futures import Future
from pathlib import Path
from threading import Lock, Thread

import structlog
from redis import exceptions
from redis.credentials import CredentialProvider

from stayline import StaylineError

_log = structlog.get_logger()

Login = tuple[str] | tuple[str, str]
"""The arguments of AUTH."""

# Microsoft Entra wants a new token three minutes before the old one expires.
_PROVIDER_SECONDS = 30.0
_PROVIDER_TIMEOUT = 30.0
_PROVIDER_STUCK_SECONDS = 60.0


class Credentials(CredentialProvider):
    """A login that never changes. One instance serves all the threads of a process."""

    can_change = False

    def __init__(self, user: str | None, password: str) -> None:
        self._user = user
        self.latest = self._login(password)
        self.accepted: Login | None = None
        """The login that Redis accepted most recently."""
        self.refused: Login | None = None
        """The last login whose refusal was logged."""

    def _login(self, password: str) -> Login:
        return (self._user, password) if self._user else (password,)

    async def start(self) -> None:
        """Get the first login, or raise `StaylineError`."""

    async def refresh(self) -> None:
        """Update `latest` now. If that fails, log a warning and keep the previous login."""

    async def refresh_if_due(self) -> None:
        await self.refresh()

    def refusal(self, error: Exception, login: Login) -> Exception:
        """Turn Redis's refusal of a login into an error that is safe to log."""
        text = without_arguments(str(error))
        # Only a long password is a secret that Redis could be quoting. "user" is in its own text.
        if len(login[-1]) >= 8:
            text = text.replace(login[-1], "...")
        return exceptions.AuthenticationError(text + self._advice())

    def _advice(self) -> str:
        return ""

    async def get_credentials_async(self) -> Login:
        """Return the login to redis-py, which connects to the sentinels."""
        await self.refresh()
        return self.latest


class PasswordFile(Credentials):
    """A password in a file. The file is opened by name each time, so it can be replaced."""

    can_change = True

    def __init__(self, user: str | None, path: str) -> None:
        self._path = Path(path)
        self._problem: str | None = None
        super().__init__(user, self._read())

    def _read(self) -> str:
        try:
            password = self._path.read_text("utf-8-sig").strip("\r\n")
        except OSError as error:
            cause = error.strerror
        except ValueError:
            cause = "It is not UTF-8 text"
        else:
            if password:
                return password
            cause = "It is empty"
        raise StaylineError("invalid_url", f"Cannot use the password file {self._path}: {cause}")

    async def refresh(self) -> None:
        try:
            self.latest, self._problem = self._login(self._read()), None
        except StaylineError as error:
            if self._problem != error.message:
                _log.warning("keeping the previous Redis password", cause=error.message)
            self._problem = error.message

    def _advice(self) -> str:
        mistakes = {
            r"\0": ", which is not UTF-8 text",
            r"\n": ", which has more than one line",
            r"^\s|\s$": ", which starts or ends with a space",
            r"""^(["']).*\1$""": ", which has quotes around it",
        }
        found = (text for pattern, text in mistakes.items() if re.search(pattern, self.latest[-1]))
        return f" The password is from {self._path}{next(found, '')}."


class Provided(Credentials):
    """A login from a provider. The provider runs in a thread, because it may make a request."""

    can_change = True

    def __init__(self, user: str | None, provider: CredentialProvider) -> None:
        if not callable(getattr(provider, "get_credentials", None)):
            raise StaylineError(
                "invalid_credentials", "credential_provider must have a get_credentials method"
            )
        super().__init__(user, "")
        self._provider = provider
        self._lock = Lock()
        self._request: Future[StaylineError | None] | None = None
        self._due = self._asked_at = 0.0

    async def start(self) -> None:
        if not self.latest[-1] and (error := await self._ask()):
            raise error

    async def refresh(self) -> None:
        if error := await self._ask():
            _log.warning("keeping the previous Redis password", cause=error.message)

    async def refresh_if_due(self) -> None:
        if time.monotonic() >= self._due:
            await self.refresh()

    async def _ask(self) -> StaylineError | None:
        with self._lock:
            # The random part keeps a fleet's processes from all logging in at the same moment.
            self._due = time.monotonic() + _PROVIDER_SECONDS * random.uniform(0.5, 1)
            if (request := self._request) is None or request.done() or self._is_stuck():
                request = self._request = Future()
                self._asked_at = time.monotonic()
                # A running future cannot be cancelled, so other callers can keep waiting for it.
                request.set_running_or_notify_cancel()
                # A provider that hangs must not keep the process from exiting.
                Thread(target=lambda: request.set_result(self._fetch()), daemon=True).start()
        try:
            # In Python 3.11, `wait_for` ignores a cancellation that coincides with the result.
            async with asyncio.timeout(_PROVIDER_TIMEOUT):
                return await asyncio.wrap_future(request)
        except TimeoutError:
            return _provider_error(f"gave no answer in {_PROVIDER_TIMEOUT:g} s")

    def _is_stuck(self) -> bool:
        """Whether to give up on a call that hangs. Its thread stays, so this must be rare."""
        return time.monotonic() - self._asked_at > _PROVIDER_STUCK_SECONDS

    def _fetch(self) -> StaylineError | None:
        try:
            login: object = self._provider.get_credentials()
        except Exception as error:
            # The exception's text is left out of the message, because it may quote a secret.
            failure = _provider_error(f"raised {type(error).__name__}")
            failure.__cause__ = error
            return failure
        match login:
            case [str(password)] if password:
                self.latest = self._login(password)
            case [str() | None as user, str(password)] if password:
                self.latest = (user, password) if user else self._login(password)
            case _:
                return _provider_error("must return (password,) or (user, password), as text")
        return None


def _provider_error(problem: str) -> StaylineError:
    return StaylineError("invalid_credentials", f"The provider's get_credentials {problem}")


def without_arguments(message: str) -> str:
    """Cut Redis's "unknown command" error before it quotes the arguments, such as a password."""
    return message.partition(", with args")[0]
