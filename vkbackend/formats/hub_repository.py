"""One repository on the hub: its files, downloads with progress, and failures as one line.

huggingface_hub is slow to import, so it is imported only when the network is needed.
"""

from pathlib import Path
from typing import Any

from vkbackend.errors import Error
from vkbackend.formats.messages import printable, reason
from vkbackend.formats.progress import Progress

_LISTING_TIMEOUT_SECONDS = 30


class Repository:
    """`files` are those on the hub or, when it can't be reached, those that were downloaded before."""

    def __init__(self, name: str, progress: Progress | None) -> None:
        from huggingface_hub import HfApi, try_to_load_from_cache

        self.name = name
        self._progress = progress
        self._api = HfApi(library_name="vkinfer")
        self._snapshot: Path | None = None
        try:
            info = self._api.model_info(name, timeout=_LISTING_TIMEOUT_SECONDS)
            self.files = {sibling.rfilename for sibling in info.siblings or ()}
        except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
            config = None if isinstance(error, ValueError) else try_to_load_from_cache(name, "config.json")
            if not isinstance(config, str):
                raise self._failure(name, error) from None
            self._snapshot = Path(config).parent
            self.files = {path.name for path in self._snapshot.iterdir()}

    def download(self, file: str) -> Path:
        if self._snapshot:
            return self._snapshot / file
        try:
            bar = _progress_bar(f"Downloading {printable(file)}", self._progress)
            return Path(self._api.hf_hub_download(self.name, file, tqdm_class=bar))
        except Exception as error:
            raise self._failure(f"{printable(file)} from {self.name}", error) from None

    def _failure(self, what: str, error: BaseException) -> Error:
        from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

        if isinstance(error, LocalEntryNotFoundError):  # says only that the cache couldn't stand in
            error = error.__cause__ or error
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, GatedRepoError):
            return Error(f"{self.name} is gated; accept its terms on the hub, then log in with `hf auth login`")
        if status in (401, 403, 404):
            return Error(f"the hub has no {what} that you may read; check the name, or log in with `hf auth login`")
        return Error(f"can't download {what}: {reason(error)}; check the connection and free disk space, then retry")


def _progress_bar(label: str, progress: Progress | None) -> Any:
    """A tqdm class that draws nothing and reports to `progress`."""
    from huggingface_hub.utils.tqdm import tqdm

    bars: list[tqdm] = []  # one download may open two, for bytes received and bytes written

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            bars.append(self)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if progress and (total := bars[0].total):
                progress(label, min(max(bar.n for bar in bars), total), total)

    return Bar
