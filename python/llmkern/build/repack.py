"""Adding files to a wheel that a backend has packed."""

import csv
import hashlib
import io
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo


def dist_info(wheel: Path) -> str:
    """The name of the wheel's metadata folder."""
    with ZipFile(wheel) as archive:
        folders = (name.partition("/")[0] for name in archive.namelist())
        return next(folder for folder in folders if folder.endswith(".dist-info"))


def repack(wheel: Path, changes: Mapping[str, bytes | None]) -> None:
    """Add or replace the files named in `changes`, and remove those that are None.

    The metadata's folder takes the version in the wheel's file name, in case that was changed.
    The same wheel and the same changes give the same bytes.
    """
    info = dist_info(wheel)
    record, rows = f"{info}/RECORD", []
    stems = info.removesuffix("dist-info"), "-".join(wheel.name.split("-")[:2]) + "."

    def renamed(name: str) -> str:
        return name.replace(*stems, 1) if name.startswith(stems[0]) else name

    with ZipFile(wheel) as old, ZipFile(partial := wheel.with_suffix(".partial"), "w") as new:

        def write(name: str, content: bytes) -> None:
            like = members.get(name, members[record])
            member = ZipInfo(renamed(name), like.date_time)
            member.external_attr = like.external_attr
            new.writestr(member, content, ZIP_DEFLATED)

        members = {member.filename: member for member in old.infolist() if not member.is_dir()}
        # The format asks for the metadata at the end.
        for name in sorted({*members, *changes} - {record}, key=lambda n: (n.startswith(info), n)):
            if (content := changes[name] if name in changes else old.read(name)) is not None:
                write(name, content)
                digest = urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
                rows.append((renamed(name), f"sha256={digest.decode()}", len(content)))
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
            [*rows, (renamed(record), "", "")]
        )
        write(record, text.getvalue().encode())
    partial.replace(wheel)
