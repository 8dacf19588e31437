import pytest

from warmkiln.cli import main


@pytest.fixture
def warmkiln(eager, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("WARMKILN_SERVER", eager.address)
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = main(words)
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run
