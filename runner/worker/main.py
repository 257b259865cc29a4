"""The worker's loop: answer the parent's requests, one at a time."""

import faulthandler
import gc
import os
import sys
from multiprocessing.connection import Connection

from runner.errors import UsageError
from runner.protocol import Beacon, Examine, FindDevice, TryCode, TryFile, TryImport, TryPackage
from runner.worker import allocator, watch


def main() -> None:
    channel, shared, parent = map(int, sys.argv[2:])
    del sys.argv[1:]
    watch.die_with(parent)
    os.set_inheritable(channel, False)
    faulthandler.enable()
    allocator.keep_freed_memory()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    # These import torch, which must find the allocator already set, and takes seconds that need watching.
    gc.disable()
    from runner.worker import calls, clock, editor, examination, inputs, measure

    gc.freeze()
    gc.enable()
    connection, watcher = Connection(channel), watch.Watcher(Beacon(shared))
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        answer: object = None
        try:
            match request:
                case FindDevice(device):
                    answer = clock.find_hardware(device)
                case Examine(device, threads):
                    answer = examination.of_device(device, threads)
                case TryPackage(name):
                    answer = examination.of_package(name)
                case TryImport(path):
                    calls.find(path)
                case TryFile(entry):
                    inputs.read_file(entry)
                case TryCode(device, files, sources):
                    editor.check(device, files, sources)
                case (case, pending, files):
                    answer = measure.Measurement(case, pending, files, watcher, connection.send).run()
        except UsageError as error:
            answer = str(error)
        connection.send(answer)
