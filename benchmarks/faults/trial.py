"""One contender at one setting with services of its own. Each run of the agent has a new process."""

import multiprocessing
import os
import threading
import traceback
from importlib import import_module

from benchmarks.faults.shop import Job

TIMEOUT_SECONDS = 180  # seconds after which a process is taken to hang
PROCESSES = multiprocessing.get_context("forkserver")  # forked from one that has only imported the libraries
_process_lock = threading.Lock()  # starting a process polls the others, which is not safe beside a join


class Trial:
    def __init__(self, module, setting, services, directory):
        self.module, self.setting, self.url, self.directory = module, setting, services.url, directory
        self.model, self.payments = services.model, services.payments
        self.statuses = []  # of the latest runs
        self._processes = []

    @property
    def paid(self):
        return list(self.payments.refunds.values())

    def start_run(self, request, *amounts, stream=False):
        self.model.amounts[request] = amounts
        return self.run_concurrently("ask", [request], stream)[0]

    def run_concurrently(self, action, requests, stream=False):
        """Start a process for each request, let them all go when all are ready, and give how their runs ended."""
        jobs = [Job(self.setting, self.url, self.directory, n, request, stream) for n, request in enumerate(requests)]
        try:
            pipes = [self._start(job) for job in jobs]
            for pipe in pipes:
                pipe.send(action)
            self.statuses = [_receive_status(pipe) for pipe in pipes]
        finally:
            self.kill()
        return self.statuses

    def kill(self):
        with _process_lock:
            while self._processes:
                process = self._processes.pop()
                process.kill()
                process.join()

    def _start(self, job):
        parent_pipe, child_pipe = PROCESSES.Pipe()
        process = PROCESSES.Process(target=_run_worker, args=(self.module, job, child_pipe))
        with _process_lock, child_pipe:
            process.start()
            self._processes.append(process)
        if _receive_status(parent_pipe) != "ready":
            raise RuntimeError("The agent could not be built.")
        return parent_pipe


def _receive_status(pipe):
    if not pipe.poll(TIMEOUT_SECONDS):
        raise RuntimeError("A process hangs.")
    try:
        return pipe.recv()
    except EOFError:
        return "killed"


def _run_worker(module, job, pipe):
    os.chdir(job.directory)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    start_run, approve = import_module(module).create_entry_points(job)
    pipe.send("ready")
    action = {"ask": start_run, "approve": approve}[pipe.recv()]
    try:
        pipe.send(action())
    except Exception:
        traceback.print_exc()
        pipe.send("raised")
    pipe.recv()  # stay until killed: a queue may have given this process some of another process's work
