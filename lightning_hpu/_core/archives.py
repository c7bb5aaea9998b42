"""Checks the archives that `torch.save` writes. They hold a checksum for each tensor, which PyTorch never reads."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Archive:
    """A file, or the `span` (offset and length) of one. `owner` is the rank that reads it, or None if all do."""

    path: Path
    owner: int | None = None
    span: tuple[int, int] | None = None

    def find_damage(self, rank: int = 0, ranks: int = 1, *, tensors: bool = True) -> str | None:
        """Check a rank's share: all of an archive that it owns, and every so many records of one that has no owner."""
        if self.owner is not None and self.owner % ranks != rank:
            return None
        try:
            with self.path.open("rb") as file:
                file.seek(self.span[0] if self.span else 0)
                with zipfile.ZipFile(io.BytesIO(file.read(self.span[1])) if self.span else file) as archive:
                    records = [record for record in archive.infolist() if tensors or "/data/" not in record.filename]
                    for record in records[rank::ranks] if self.owner is None else records:
                        with archive.open(record) as content:
                            while content.read(_CHUNK):
                                pass
        except FileNotFoundError:
            return f"{self.path} is missing"
        except PermissionError:
            return f"{self.path} may not be read"
        except Exception:  # damaged bytes raise errors of many kinds, and the other ranks wait for an answer
            return f"{self.path} is cut short or damaged"
        return None
