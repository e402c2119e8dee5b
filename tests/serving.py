"""For tests of servers: ways to use up a budget, and to hand work to another thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

from otel_budget import ErrorAgent


def calls_until_stopped(app, most=12):
    """How many calls a loop gets through."""
    for calls in range(most):
        try:
            app.chat(max_tokens=600)
        except ErrorAgent:
            return calls
    return most


def in_a_pool(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


def in_a_thread(job):
    results = []
    thread = threading.Thread(target=lambda: results.append(job()))
    thread.start()
    thread.join()
    return results[0]
