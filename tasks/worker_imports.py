"""What local workers load once, before they are forked: torch is most of a worker's start and of its memory."""

from fedloom.tasks.collector import without_collection

with without_collection():
    import distributed  # noqa: F401

    import fedloom.engine.evaluation
    import fedloom.engine.work  # noqa: F401
