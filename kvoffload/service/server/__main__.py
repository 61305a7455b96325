"""The process that an engine starts when it finds no service. `client/launcher.py` is the other side.

It reads its settings from standard input, and listens at the descriptor that is its argument. It closes standard
output once it serves, after writing the error if it cannot.
"""

import json
import os
import socket
import sys


def main() -> None:
    if os.fork():  # engines end all their descendants as they shut down, and other engines may need this one
        os._exit(0)
    from kvoffload.errors import InputError, KVOffloadError
    from kvoffload.service.server.running import open_service

    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    try:
        service = open_service(json.load(sys.stdin), listener)
    except (KVOffloadError, OSError) as error:
        listener.close()
        print(json.dumps({"is_bad_input": isinstance(error, InputError), "error": str(error)}), flush=True)
        os._exit(1)
    print("{}", flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    os.chdir("/")
    service.run()
    os._exit(0)  # without waiting for a thread that a hung disk holds


if __name__ == "__main__":
    main()
