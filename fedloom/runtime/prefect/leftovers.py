"""What Prefect keeps in this process of flows that have ended."""

import contextlib

from prefect._internal.concurrency.threads import get_global_loop


def forget_stopped_services() -> bool:
    """Let go of what Prefect's stopped services hold, and return whether there were any.

    Prefect starts services for each flow's logs and events. Until the process ends, it keeps a call that would stop
    each, with the flow's whole context: its options, and so the user's model and data.
    """
    calls = get_global_loop()._on_shutdown
    has_found = False
    for call in list(calls):
        service = getattr(call.fn, "__self__", None)
        done = getattr(service, "_done_event", None)
        if not done or not done.is_set():
            continue
        has_found = True
        with contextlib.suppress(ValueError):  # Another thread's flow may be doing the same.
            calls.remove(call)
        # A hook for the exit keeps the service itself, and each of its clients has a megabyte of certificates.
        for name in "_client", "_orchestration_client":
            vars(service).pop(name, None)
    return has_found
