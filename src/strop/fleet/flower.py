"""Flower, for a fleet whose data must stay on its devices. The client speaks as Flower's own strategies expect."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from strop.errors import needing
from strop.fleet.device import Device

with needing("flower", "strop.fleet.flower"):
    from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.common.constant import ErrorCode

__all__ = ["Device", "arrays", "client_app"]


def client_app(setup: Callable[[Context], Device], **options: Any) -> ClientApp:
    """`setup` makes the device anew for each message. `options` are `ClientApp`'s, such as its `mods`."""
    app = ClientApp(**options)
    app.train()(partial(_answer, setup, True))
    app.evaluate()(partial(_answer, setup, False))
    return app


def arrays(device: Device) -> ArrayRecord:
    """What the device would send now. Strategies that need to know the starting point take this."""
    return ArrayRecord({name: Array(each) for name, each in device.tensors().items()})


def _answer(setup: Callable[[Context], Device], trains: bool, message: Message, context: Context) -> Message:
    try:
        device, config = setup(context), message.content["config"]
        tensors = {name: each.numpy() for name, each in message.content["arrays"].items()}
        if trains:
            samples, metrics = device.train(tensors, config["server-round"], config.get("lr"))
        else:
            samples, metrics = device.evaluate(tensors)
    except Exception as error:
        # Flower would pass the text to the server, and it may name a private file or quote a sample.
        logging.getLogger("strop").exception("This device sits the round out.")
        reason = f"{type(error).__name__}. The details stay in the device's log."
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
    content = {"metrics": MetricRecord({**metrics, "num-examples": samples})}
    return Message(RecordDict(content | ({"arrays": arrays(device)} if trains else {})), reply_to=message)
