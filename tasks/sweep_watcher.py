"""How the sweep flow tells its caller how the cells are getting on."""

from fedloom.tasks.watcher import Watcher


class SweepWatcher(Watcher):
    """This one pays no attention."""

    def planned(self, cells: int, missing: int) -> None:
        pass

    def cell(self, name: str) -> Watcher:
        """The watcher of a cell that is about to start."""
        return Watcher()
