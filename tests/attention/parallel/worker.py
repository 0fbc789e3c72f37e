"""One rank: joins the group, then answers requests until it is killed."""

import ctypes
import faulthandler
import importlib
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def main(descriptor, folder):
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case pytest is killed outright
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(int(descriptor), False)
    pipe = Connection(int(descriptor))

    import torch
    import torch.distributed as dist

    backend = os.environ["RANKS_BACKEND"]
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.cuda.init()  # or DeviceMesh would pick a device again
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    while True:
        request = pipe.recv_bytes()
        try:
            os.environ["PYTEST_CURRENT_TEST"], module, name, arguments = pickle.loads(request)
            answer = pickle.dumps((True, getattr(importlib.import_module(module), name)(*arguments)))
        except BaseException:  # pytest's own failures are not Exceptions
            answer = pickle.dumps((False, f"raised:\n{traceback.format_exc()}"))
        pipe.send_bytes(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
