"""When `dev.py` sets up, and when it does not. CI runs the real set-up."""

import subprocess
import venv

import pytest

import dev


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """Moves `dev` to an empty project, and lists what pip is asked for instead of running it."""
    asked, create = [], venv.create
    for name in ("VENV", "PROGRAMS", "STAMP"):
        monkeypatch.setattr(dev, name, tmp_path / getattr(dev, name).relative_to(dev.ROOT))
    monkeypatch.setattr(dev, "ROOT", tmp_path)
    monkeypatch.setattr(dev, "PYTHON", str(dev.PROGRAMS / "python"))
    monkeypatch.setattr(venv, "create", lambda path, with_pip, **options: create(path, **options))
    monkeypatch.setattr(subprocess, "call", lambda command, cwd: asked.append(command[-1]))
    (tmp_path / "pyproject.toml").write_text("first")
    return asked


def test_each_extra_is_installed_once_and_again_when_the_project_changes(installs):
    for extra in ("examples", "test", "examples", "test"):
        dev.set_up(extra)
    assert installs == [".[examples]", ".[test]"]
    (dev.ROOT / "pyproject.toml").write_text("second")
    dev.set_up("test")
    assert installs == [".[examples]", ".[test]", ".[test]"]


@pytest.mark.parametrize("ending", [KeyboardInterrupt, SystemExit])
def test_an_install_that_did_not_finish_starts_from_nothing(installs, ending):
    def pip(command, cwd):
        (dev.VENV / "half a package").mkdir()
        if ending is KeyboardInterrupt:
            raise KeyboardInterrupt
        return 1

    dev.set_up("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess, "call", pip)
        with pytest.raises(ending):
            dev.set_up("test")
    dev.set_up("examples")
    assert installs == [".[examples]", ".[examples]"]
    assert not (dev.VENV / "half a package").exists()


def test_someone_elses_environment_is_left_alone(installs):
    dev.VENV.mkdir()
    (dev.VENV / "pyvenv.cfg").write_text("mine")
    with pytest.raises(SystemExit, match="Move it away"):
        dev.set_up("test")
    assert (dev.VENV / "pyvenv.cfg").read_text() == "mine"
