"""A transport on which a missing wait or an early reuse gives NaN."""

from trainer.devices.transport import Transport


class LateTransport(Transport):
    """A copy destroys its destination at once, and arrives only when it is waited for."""

    def start(self, copies):
        for destination, _ in copies:
            destination.fill_(float("nan") if destination.is_floating_point() else 255)
        return lambda: Transport.start(self, copies)
