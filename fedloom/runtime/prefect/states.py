"""A flow run's state, where Prefect's own handling of it is not enough: pauses, and subflows that are stopped."""

from uuid import UUID

from prefect import get_client
from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from prefect.states import Cancelled


def was_scheduled() -> bool:
    """Whether a schedule started this flow run, and not a person."""
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.auto_scheduled)


def raise_if_paused() -> None:
    """Raise Prefect's Pause if the flow run was paused in the UI. Prefect itself looks only as a task starts."""
    context = FlowRunContext.get()
    if context:
        context.flow_run_suspension_request.raise_if_requested()


def mark_cancelled(message: str) -> None:
    """End this flow run as cancelled. Unlike returning that state, it works while a parent is paused."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(UUID(flow_run.id), Cancelled(message=message), force=True)
