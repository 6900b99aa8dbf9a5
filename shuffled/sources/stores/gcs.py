"""Objects on Google Cloud Storage."""

import inspect

from shuffled.sources.stores.retries import OtherVersionError
from shuffled.sources.stores.store import Entry, Store, entry_of


class GcsStore(Store):
    """This lists every key, and reads the generation of an object that was listed."""

    is_flat = True

    def ls(self, folder: str) -> list[Entry]:
        """List a folder. gcsfs drops the slashes at the end of a name, so `a//` shows as `a`."""
        plain = folder.rstrip("/")
        found: dict[tuple[str, bool], Entry] = {}
        for details in self.system.ls(plain, detail=True, prefix=folder[len(plain) :]):
            path, is_folder = details["name"], details["type"] == "directory"
            path = f"{folder}/" if is_folder and path == plain else path
            if path.startswith(f"{folder}/"):
                found[path, is_folder] = entry_of(path, details)
        return list(found.values())

    def read(self, file: Entry, start: int, stop: int) -> bytes:
        if not self.is_pinned(file):
            return super().read(file, start, stop)
        generation = file.version.removeprefix("generation:")
        try:
            data: bytes = self.system.cat_file(file.path, start, stop, generation=generation)
        except FileNotFoundError:
            self.info(file.path)  # This fails if the object is gone, and not just replaced.
            raise OtherVersionError from None
        return data

    def is_pinned(self, file: Entry) -> bool:
        """Not every release of gcsfs can ask for a generation. The others ignore the keyword."""
        can_ask = "generation" in inspect.signature(self.system.url).parameters
        return can_ask and file.version.startswith("generation:")
