"""What the clock needs to know of the devices."""

from fedloom.numeric import Array
from fedloom.options.devices import DeviceOptions
from fedloom.randomness import stream


class Fleet:
    def __init__(self, options: DeviceOptions, clients: int, seed: int) -> None:
        self.options, self.clients, self.seed = options, clients, seed

    def duration_us(self, client: int, examples_seen: int, bytes_down: int, bytes_up: int) -> int:
        """From sending a task to its upload's arrival. At least 1, so that time always moves on."""
        return max(round(self.options.ms_per_example * 1000 * examples_seen), 1)

    def drops(self, round: int, client: int, repeat: int) -> bool:
        rate = self.options.dropout_rate
        return bool(rate) and stream(self.seed, "dropout", round, client, repeat).random() < rate

    def available(self, time_us: int) -> Array | None:
        """The sorted clients that can be sent work now, or None if all always can."""
        return None

    def next_opening_us(self, time_us: int) -> int | None:
        """The first later moment at which some client becomes available."""
        return None

    def most_available(self) -> int:
        """The most clients that are ever available at once."""
        return self.clients
