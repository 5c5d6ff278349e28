"""Assertions on the windows that a real client's conversation went through."""

from tests.harness import check_fits


def working(model):
    return [request for request in model.requests if not request.asks_for_handoff]


def rollovers(model):
    return len({request.window for request in model.requests if request.opening})


def check_new_windows(model, wanted):
    """Every request after the first rollover has each text. The handoffs are scripted, and have none of them."""
    check_fits(model.requests)
    assert rollovers(model) >= 3
    later = [request for request in working(model) if request.opening]
    assert len({request.identity["Thread id"] for request in later}) == 1
    for at, request in enumerate(later):
        assert [name for name, text in wanted.items() if text not in request.text] == [], f"request {at}"
    return later
