"""The imports that local workers share by forking: torch is most of a worker's start and of its memory."""

from fedloom.runtime.garbage import gc_paused

with gc_paused():
    import distributed  # noqa: F401

    import fedloom.model_stores.dense.work
    import fedloom.runtime.dask.nodes  # noqa: F401
