from released.routes import replies
from released.surface import fields, lost, recorded

RELEASED = recorded("routes.json")


def test_every_route_takes_the_fields_that_it_took_and_gives_those_that_it_gave(
    tmp_path, checkpoint
):
    found = replies(tmp_path, checkpoint("whisper"))
    for name, released in RELEASED.items():
        status, body = found[name]
        assert (name, status, lost(released["fields"], fields(body))) == (
            name,
            released["status"],
            [],
        )
