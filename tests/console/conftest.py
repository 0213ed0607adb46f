import pytest

from support import console_scene


@pytest.fixture
def desk(ledger):
    return console_scene.desk()


@pytest.fixture
def client(ledger):
    with console_scene.console() as link, console_scene.visitor(link) as found:
        yield found
