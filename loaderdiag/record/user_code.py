"""Telling the user's files from libraries'."""

import sysconfig

from loaderdiag.errors import PACKAGE_FOLDER

_LIBRARIES = (PACKAGE_FOLDER, sysconfig.get_path("stdlib"), "<frozen")


def is_users_file(path: str) -> bool:
    return not ("site-packages" in path or "dist-packages" in path or path.startswith(_LIBRARIES))
