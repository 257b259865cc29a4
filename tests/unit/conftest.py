import logging

import pytest

from tests.end_to_end.conftest import device as device


@pytest.fixture
def said(monkeypatch):
    """The messages that the runner has for the user."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("runner"), "handlers", [handler])
    logging.getLogger("runner").setLevel(logging.INFO)
    return messages
