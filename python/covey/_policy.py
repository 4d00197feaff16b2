"""The least privacy that a client accepts."""

from dataclasses import dataclass

from ._options import check_count, check_number, require


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The least privacy that a client accepts, which it checks itself.

    By default it contributes only with noise for an epsilon of 10, among at least 20 clients, and
    over HTTPS. Those three defaults do not apply to a server on this machine.
    """

    max_epsilon: float | None = None
    """Requires differential privacy, with at most this epsilon over all rounds of a task."""
    max_delta: float | None = None
    """The delta at which epsilon is worked out. The default is 1e-5."""
    min_clients: int | None = None
    """The fewest clients in a sum."""
    min_collusion: float | None = None
    """The share of a cohort that may collude with the server. The default is 0.05."""
    allow_exact: bool = False
    """Contributes to sums without noise, or with the server's own."""
    allow_central: bool = False
    """Accepts noise from the server, or from a helper that is not pinned."""
    allow_http: bool = False
    """Allows `http://`, for a private network."""
    allow_strings: bool = False
    """Reports frequent strings, whose sum shows the server every string of a cohort."""

    def __post_init__(self) -> None:
        check_number(
            "max_epsilon", self.max_epsilon, lambda n: n > 0, "a positive number"
        )
        check_number(
            "max_delta", self.max_delta, lambda n: 0 < n < 1, "above 0 and below 1"
        )
        check_count("min_clients", self.min_clients, 2)
        share = "at least 0 and below 1"
        check_number("min_collusion", self.min_collusion, lambda n: 0 <= n < 1, share)
        for name, value in vars(self).items():
            # The string "false" must not allow anything.
            if name.startswith("allow_"):
                require(name, value, isinstance(value, bool), "True or False")
