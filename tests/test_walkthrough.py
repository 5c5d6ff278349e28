from docs import walkthrough


def test_the_walkthrough_shows_todays_requests():
    page = walkthrough.PAGE.read_text("utf-8")
    assert walkthrough.filled(page) == page, "It is stale: run `make docs`."
    # The page's own sentences depend on these.
    assert "0.15 metres" not in page.partition("request: opening")[2].partition("request: recall")[0]
    assert "0.15 metres" in page.partition("request: recall")[2]
