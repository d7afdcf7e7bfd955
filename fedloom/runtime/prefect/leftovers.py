"""What Prefect keeps in this process of flows that have ended."""

import contextlib

from prefect._internal.concurrency.threads import get_global_loop


def forget_stopped_services() -> bool:
    """Drop the calls that would stop services which have stopped already, and return whether there were any.

    Prefect starts services for each flow's logs and events. Until the process ends, it keeps such a call for each,
    with the flow's whole context: its options, and so the user's model and data.
    """
    calls = get_global_loop()._on_shutdown
    needless = [call for call in calls if getattr(getattr(call.fn, "__self__", None), "_stopped", False)]
    # In place, since another thread's flow may be adding to the list.
    for call in needless:
        with contextlib.suppress(ValueError):
            calls.remove(call)
    return bool(needless)
