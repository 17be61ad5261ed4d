"""Work that other cores can do before it is needed."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any


def end_with_parent() -> None:
    """Without this, a worker would wait for work for ever after its run was killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Ahead:
    """A pure function whose calls can be announced. Without workers, each is computed when it is asked for."""

    def __init__(self, function: Callable[..., Any], workers: int) -> None:
        self.function = function
        self.pool = (
            ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), end_with_parent) if workers else None
        )
        self.promised: dict[tuple[Hashable, ...], Future] = {}

    def announce(self, calls: Iterable[tuple[Hashable, ...]]) -> None:
        for call in calls:
            if self.pool and call not in self.promised:
                self.promised[call] = self.pool.submit(self.function, *call)

    def __call__(self, *call: Hashable) -> Any:
        if call not in self.promised:
            self.promised[call] = Future()
            self.promised[call].set_result(self.function(*call))
        return self.promised[call].result()

    def keep_only(self, wanted: Callable[..., bool]) -> None:
        self.promised = {call: future for call, future in self.promised.items() if wanted(*call)}

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)
