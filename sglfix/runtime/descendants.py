"""Carries activation to every descendant through the environment, however it is started."""

import os
import site
from pathlib import Path

from sglfix.settings import ENABLE

_BOOT_FOLDER = str(Path(__file__).with_name("boot"))
_SERVER_PID = "_SGLFIX_SERVER_PID"
_REPORTED = "_SGLFIX_REPORTED"


def enable_in_descendants() -> None:
    os.environ[ENABLE] = "1"
    if _pth_file_is_read():
        return
    search_path = os.environ.get("PYTHONPATH", "")
    if search_path.split(os.pathsep)[0] != _BOOT_FOLDER:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT_FOLDER, search_path]))


def join_server() -> int:
    """The pid of the first process in this line of descent to import SGLang."""
    return int(os.environ.setdefault(_SERVER_PID, str(os.getpid())))


def leave_server() -> None:
    """Makes this process a server of its own, whoever started it."""
    os.environ.pop(_SERVER_PID, None)


def not_yet_reported(messages: list[str]) -> list[str]:
    """Leaves out what this process or an ancestor has said, and marks the rest as said."""
    reported = os.environ.get(_REPORTED, "").split("\n")
    if messages:
        os.environ[_REPORTED] = "\n".join(messages)
    return [message for message in messages if message not in reported]


def _pth_file_is_read() -> bool:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return any(Path(folder, "sglfix.pth").exists() for folder in folders)
