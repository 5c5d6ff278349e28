"""The dashboard's queries, on a replica that has seen none of the requests."""

import httpx2

from tests.cli import transom
from tests.harness import Error
from tests.plain import eventually
from tests.test_dashboard import SMALL, fail, name_of


def test_another_replica_shows_searches_forgets_and_signs_out(url, launch, start):
    first, second = (launch({"store": {"archive": True, "timeout": 60}}, ["--store", url]) for _ in range(2))
    talk = start(SMALL, proxy=first, user="ann")
    fail(talk, Error(400, "The sprocket is loose."))
    talk.say("Paint the shed.")
    talk.say("Use linseed oil.")

    with httpx2.Client(verify=False, trust_env=False, timeout=60) as http:
        http.get(transom("ui", "--store", url, "--port", first.port, "--no-serve").stdout.strip())

        def get(path):
            return http.get(f"{second.url}/ui/api/{path}").json()

        listing = get('conversations?q="linseed oil"')
        assert [row["title"] for row in listing["conversations"]] == ["Paint the shed."]
        assert listing["without_text"] == 0
        assert get(f"conversations/{name_of(talk)}/requests/2?q=linseed")["seen"]
        assert eventually(lambda: [text for one in get("incidents")["incidents"] for text in one["messages"]]) == [
            "The sprocket is loose."
        ]
        assert http.delete(f"{second.url}/ui/api/conversations/{name_of(talk)}").json() == {
            "forgotten": [name_of(talk)]
        }
        # The failed request began no conversation, and its error goes all the same.
        transom("forget", "--user", "ann", "--store", url, status=1)
        assert [one["messages"] for one in get("incidents")["incidents"]] == [[]]

        copied = dict(http.cookies)
        http.post(f"{first.url}/ui/sign-out")
        http.cookies = copied
        assert get("totals")["error"]["code"] == "token_needed"
