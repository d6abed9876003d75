"""Runs a command, adopts its orphans as init would, and exits when the last descendant has.

An orphaned SGLang worker signals whichever process adopted it, so a test must supply that process.
"""

import contextlib
import ctypes
import os
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36

ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
for number in (signal.SIGINT, signal.SIGQUIT):
    signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler is not inherited.
os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
