#!/bin/sh
# The first step of a build: readies the parent for pip, or says why it won't do.
# Its argument is the Python that jobs will start.
set -eu
python=$1

refuse() {
    echo "tunery: $*" >&2
    exit 1
}

mkdir -p /opt/tunery/bin
if ! command -v "$python" >/dev/null; then
    [ "$python" = python ] && other=$(command -v python3) ||
        refuse "the parent image has no $python. Choose one with Python 3.11 or later."
    ln -sf "$other" /opt/tunery/bin/python
fi

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    refuse "the parent image has $("$python" -V 2>&1). Choose one with Python 3.11 or later."

# pip installs here for a user who is not root. Such a user may have packages, or no home at all.
if [ ! -e /opt/tunery/user ]; then
    if [ -w "${HOME:-}/.local" ]; then
        ln -s "${HOME:-}/.local" /opt/tunery/user
    else
        mkdir /opt/tunery/user
    fi
fi

"$python" -c '
import os, site, sys, sysconfig
sys.exit(not (site.ENABLE_USER_SITE or os.access(sysconfig.get_path("purelib"), os.W_OK)))' ||
    refuse "the parent image's user can't write to its virtual environment. Make that user its owner."

"$python" -c 'import pip' 2>/dev/null || "$python" -m ensurepip ||
    refuse "the parent image's Python has no pip. Install it there, or choose another parent."
