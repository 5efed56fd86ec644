from tests import api_reference


def test_every_public_name_and_signature_is_as_recorded():
    """A released name or argument stays. After an addition: python -m tests.api_reference."""
    assert api_reference.render().splitlines() == api_reference.PAGE.read_text().splitlines()
